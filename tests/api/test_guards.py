"""`guard` and its three outcomes, on a real Ray."""

import inspect
import logging
import threading
import warnings

import pytest
import ray
from helpers import MIB, culprits, numbers, scores
from ray import tune
from ray.tune import run as imported_before_any_guard

import closure_probe as cp

pytestmark = pytest.mark.usefixtures("cluster")


def trainable(mib):
    data = numbers(mib)

    def train(config):
        return {"score": int(data[-1])}

    return train, int(data[-1])


def test_offload_runs_what_ray_would_refuse_and_logs_one_line(caplog):
    train, expected = trainable(110)
    with cp.guard() as guard, caplog.at_level(logging.WARNING, "closure_probe"):
        assert scores(train, num_samples=2) == [expected] * 2
    [report] = guard.reports
    assert culprits(report) == ["data"]
    [line] = [record.getMessage() for record in caplog.records if record.name == "closure_probe"]
    assert "train" in line
    assert "data (110.0 MiB)" in line


def test_raise_stops_before_ray_and_the_cluster_stays_usable():
    with cp.guard(on_oversize="raise") as guard:
        with pytest.raises(cp.ClosureTooLargeError, match=r"110\.0 MiB 100%  data") as caught:
            imported_before_any_guard(trainable(110)[0])
        small, expected = trainable(1)
        assert scores(small) == [expected]
    assert isinstance(caught.value, ValueError)
    assert guard.reports[0] is caught.value.report
    assert len(guard.reports) == 2


def test_warn_reports_at_the_users_line_and_goes_on():
    train, expected = trainable(2)
    with cp.guard("1MB", "warn"), pytest.warns(cp.ClosureSizeWarning, match="data") as caught:
        [result] = tune.Tuner(train, run_config=tune.RunConfig(verbose=0)).fit()
    assert result.metrics["score"] == expected
    assert [w.filename for w in caught if w.category is cp.ClosureSizeWarning] == [__file__]


def test_a_trainable_within_budget_reaches_ray_untouched(caplog):
    train, _ = trainable(1)
    with cp.guard(cp.measure(train).total_bytes) as guard, warnings.catch_warnings():
        warnings.simplefilter("error", cp.ClosureSizeWarning)
        [trial] = tune.run(train, verbose=0).trials
    assert len(ray.cloudpickle.dumps(trial.get_trainable_cls())) > MIB
    assert len(guard.reports) == 1
    assert not [record for record in caplog.records if record.name == "closure_probe"]


def test_no_budget_lets_through_what_ray_would_count_twice():
    train, expected = trainable(55)
    with cp.guard("1GB") as guard:
        assert scores(train, num_samples=2) == [expected] * 2
    assert guard.reports[0].budget_bytes < 50 * 10**6


@pytest.mark.slow
def test_the_largest_trainable_that_is_let_through_does_run():
    with cp.guard("1GB", "raise") as guard:
        with pytest.raises(cp.ClosureTooLargeError):
            tune.run(trainable(55)[0])
        train, expected = trainable((guard.reports[0].budget_bytes - 1000) / MIB)
        assert scores(train, num_samples=3) == [expected] * 3


def test_the_innermost_guard_decides_and_all_get_the_report():
    train, expected = trainable(2)
    with cp.guard("1MB", "raise") as outer:
        with cp.guard("1MB") as inner:
            assert scores(train) == [expected]
        with pytest.raises(cp.ClosureTooLargeError):
            tune.run(train)
    assert (len(outer.reports), len(inner.reports)) == (2, 1)


def test_a_guard_covers_a_tuner_built_earlier_and_a_librarys_thread():
    tuner = tune.Tuner(trainable(2)[0])
    errors = []

    def library():
        with pytest.raises(cp.ClosureTooLargeError) as caught:
            tuner.fit()
        errors.append(caught.value)

    with cp.guard("1MB", "raise"):
        thread = threading.Thread(target=library)
        thread.start()
        thread.join()
    assert len(errors) == 1


def test_install_lasts_until_uninstall_and_replaces_itself():
    train, expected = trainable(2)
    first, second = cp.install("1MB"), cp.install("1MB", "raise")
    try:
        with pytest.raises(cp.ClosureTooLargeError):
            tune.run(train)
    finally:
        cp.uninstall()
    cp.uninstall()
    assert scores(train) == [expected]
    assert (len(first.reports), len(second.reports)) == (0, 1)


@pytest.mark.parametrize("outcome", ["offload", "raise", "warn"])
@pytest.mark.parametrize(
    "submit", [tune.run, tune.Tuner, lambda train: tune.register_trainable("locked", train)]
)
def test_an_unpicklable_capture_is_named(submit, outcome):
    held = {"lock": threading.Lock()}
    with cp.guard(on_oversize=outcome), pytest.raises(cp.UnpicklableCaptureError) as caught:
        submit(lambda config: held)
    assert "Ray cannot pickle held['lock']" in str(caught.value)
    assert caught.value.report.findings[0].path == "held['lock']"


def test_a_heavy_config_value_warns_or_raises_and_is_not_rewritten():
    def train(config):
        return {"score": len(config["data"])}

    config = {"data": numbers(2)}
    with cp.guard(on_oversize="raise"), pytest.raises(cp.ClosureTooLargeError, match="'data'"):
        tune.run(train, config=config)
    with cp.guard(), pytest.warns(cp.ClosureSizeWarning, match=r"param_space\['data'\]"):
        assert scores(train, config=config) == [len(config["data"])]


def test_what_is_no_trainable_gets_rays_own_error():
    for wrong in ("never registered", 5):
        with pytest.raises((tune.TuneError, ImportError)) as plain:
            tune.run(wrong)
        with cp.guard(), pytest.raises(plain.type) as guarded:
            tune.run(wrong)
        assert str(guarded.value) == str(plain.value)


@pytest.mark.parametrize("make", [cp.guard, cp.install, cp.probe])
@pytest.mark.parametrize(
    ("arguments", "accepted"),
    [
        ({"budget": "10 MBxyz"}, "10 MiB"),
        ({"budget": -1}, "10 MiB"),
        ({"on_oversize": "ignore"}, "'offload', 'raise' or 'warn'"),
        ({"copy_on_write": "no"}, "True or False"),
    ],
)
def test_bad_arguments_fail_at_once(make, arguments, accepted):
    with pytest.raises((TypeError, ValueError), match=accepted):
        make(**arguments)


def test_the_signature_of_run_stays():
    before, code = inspect.signature(tune.run), inspect.unwrap(tune.run).__code__
    with cp.guard():
        assert inspect.unwrap(tune.run).__code__ is not code
        assert inspect.signature(tune.run) == before


@pytest.mark.slow
def test_leaving_restores_ray_exactly_and_a_guard_can_come_before_init(script, running_ray):
    script("""
        import contextlib, numpy as np, ray, closure_probe as cp
        from ray import tune
        from ray.tune.impl.tuner_internal import TunerInternal

        def state():
            hooked = tune.run, tune.register_trainable, TunerInternal._validate_trainable
            return [(f, f.__code__, f.__kwdefaults__, dict(vars(f))) for f in hooked]

        before = state()
        data, extra = np.ones(2_000_000), np.ones(5)
        train = tune.with_parameters(lambda c, extra: {"n": data.sum() + extra.sum()}, extra=extra)
        with contextlib.suppress(cp.ClosureTooLargeError), cp.guard(), cp.guard(1, "raise"):
            assert state() != before
            tune.run(train)
        assert state() == before and not ray.is_initialized()

        with cp.guard():
            assert tune.Tuner(train).fit()[0].metrics["n"] == 2_000_005
        assert state() == before
    """)


def test_a_tuners_trainable_is_measured_once():
    described = []
    marker = type("Marker", (), {})()
    cp.register_describer(type(marker), lambda obj: described.append(1) or cp.Description("object"))
    with cp.guard(0):
        tuner = tune.Tuner(lambda config: marker and 0, run_config=tune.RunConfig(verbose=0))
        assert not tuner.fit().errors
    assert described == [1]
