"""The private names that the library relies on, and what happens when one moves."""

import pytest

from closure_probe.compat import names


def test_rays_names_are_in_place(script):
    script("""
        import contextlib, importlib, warnings, closure_probe as cp
        from closure_probe.cluster.hooks import ENTRY_POINTS

        warnings.filterwarnings("error", "closure_probe")  # that warning gives the name
        with cp.guard():
            for module in ENTRY_POINTS:
                with contextlib.suppress(ImportError):  # older releases lack some
                    importlib.import_module(module)
    """)


def test_torchs_names_are_in_place():
    used = [
        "torch.storage:_load_from_bytes",
        "torch._utils:_rebuild_tensor_v2",
        "torch._utils:_rebuild_tensor_v3",
        "torch:UntypedStorage._cdata",
        "torch:Tensor._indices",
        "torch:_C._has_storage",
        "torch:_C._autograd._get_sequence_nr",
        "torch:_C._profiler._RecordFunctionFast",
        "torch:nn.Module._call_impl",
        "torch.autograd:_enable_profiler",
        "torch.autograd.profiler:profile._prepare_trace",
        "torch.autograd.profiler:_is_profiler_enabled",
    ]
    assert names.missing(used) == []


def test_a_moved_name_is_announced_at_once_and_the_rest_is_still_guarded(script):
    script("""
        import pytest, ray, ray.tune.registry, closure_probe as cp
        del ray.tune.registry._make_key

        announced = "not guarding Tune.*registry:_make_key.*still works: tasks and actors"
        with pytest.warns(RuntimeWarning, match=announced):
            cp.install(0, "raise")
        ray.init(num_cpus=1, include_dashboard=False)
        with pytest.raises(cp.ClosureTooLargeError):
            ray.remote(lambda: 1).remote()
    """)


@pytest.mark.parametrize("first", ["ray.tune", "ray.train", "ray.data", "ray.serve"])
def test_hooks_wait_for_the_import_in_whatever_order_it_comes(script, first):
    pytest.importorskip(first, exc_type=ImportError)
    script(f"""
        import sys, warnings, pytest, closure_probe as cp
        warnings.filterwarnings("error", "closure_probe")
        finders = sys.meta_path.copy()
        with cp.guard(0, "raise"):
            assert "ray" not in sys.modules
            import {first}
            from ray.tune import run
            with pytest.raises(cp.ClosureTooLargeError):
                run(print)
        assert "closure_probe" not in repr([sys.meta_path, {first}.__loader__, run.__kwdefaults__])
    """)
