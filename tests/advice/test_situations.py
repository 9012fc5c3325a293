"""For each route, setting and finding: nothing is offered that is on, or that cannot work."""

import ast
import dataclasses
import re
import socket
import threading

import pytest
import ray.tune
from helpers import arrived, found, numbers

import closure_probe as cp
from closure_probe import routes
from closure_probe.guards.examination import examine
from closure_probe.settings import Settings

from .mistakes import MAKERS

ROUTES = {name: each for name, each in vars(routes).items() if isinstance(each, routes.Route)}
ROUTES["CLIENT"] = dataclasses.replace(routes.TRAINABLE, can_enclose=False, obstacle="No")
ROUTES["DETACHED"] = dataclasses.replace(routes.ACTOR, outlives_process=True)
SETTINGS = [
    None,
    Settings(10**5),
    Settings(10**5, "raise"),
    Settings(10**5, "warn", repair=True),
    Settings(10**5, repair=True, share=True),
    Settings(10**5, copy_on_write=False, leave=("other",)),
]


@pytest.mark.parametrize("name", ROUTES)
@pytest.mark.slow
def test_every_offer_fits_the_route_and_the_settings(name):
    route, mistakes = ROUTES[name], [make() for make in MAKERS]
    for settings in SETTINGS[route.is_nested :]:  # `portable` always has settings
        in_force = settings or Settings()
        for mistake in mistakes:
            report = examine(mistake.original, route, settings).report
            text = " ".join(report.to_text(None).split())
            barred = {
                "guard()": settings or not route.is_rays,
                "repair=True": in_force.repair or not route.can_enclose,
                "portable": route.can_enclose,
                "leave=": not route.can_enclose,
                "share=True": in_force.share or not (in_force.copy_on_write and route.can_enclose),
                'on_oversize="offload"': in_force.on_oversize == "offload" or not route.can_offload,
                "ray.put": route.outlives_process or not route.is_rays,
                "with_parameters": route.code != "trainable",
                "trial": route.code != "trainable",
                "Ray": not route.is_rays,
            }
            assert not [words for words, is_barred in barred.items() if is_barred and words in text]
            for finding in report.findings:
                for changed in offered_in(finding.fix, in_force):
                    after = examine(mistake.original, route, changed).report
                    assert (finding.code, finding.path) not in found(after)


def offered_in(fix, settings):
    if "repair=True" in fix:
        yield dataclasses.replace(settings, repair=True)
    if leave := re.search(r"leave=(\[.*?['\"]\])[ .]", fix):
        patterns = tuple(ast.literal_eval(leave[1]))
        assert set(settings.leave) < set(patterns)
        yield dataclasses.replace(settings, leave=patterns)


class Service:
    def __init__(self):
        self.lock, self.link = threading.Lock(), socket.socket()

    def count(self, config):
        with self.lock:
            return 1

    def send(self, config):
        return self.count(config) + self.descriptor

    @property
    def descriptor(self):
        return self.link.fileno()

    def by_name(self, config):
        return getattr(self, "link").fileno()  # noqa: B009

    def through_a_helper(self, config):
        return descriptor_of(self)


def descriptor_of(service):
    return service.link.fileno()


@pytest.mark.parametrize("method", ["count", "send", "by_name", "through_a_helper"])
def test_repair_is_offered_only_where_the_repaired_code_runs(method):
    service = Service()
    with service.link:
        trainable = getattr(service, method)
        is_offered = "repair=True" in cp.measure(trainable).to_text(None)
        repaired, _ = arrived(trainable)
    assert is_offered == (method == "count")
    if is_offered:
        assert repaired({}) == 1
    else:
        with pytest.raises(RuntimeError, match="left it behind"):
            repaired({})


def test_a_task_an_actor_and_a_deployment_are_measured_as_what_they_are():
    serve, table = pytest.importorskip("ray.serve"), numbers(12)

    class Model:
        def __init__(self, weights=None):
            self.table = table

    measured = ray.remote(lambda: table), ray.remote(Model), serve.deployment(Model).bind(3)
    reports = [*map(cp.measure, measured)]
    assert [report.subject for report in reports] == ["task", "actor", "deployment"]
    for report in reports:
        assert report.culprits[0].path.endswith("table")
        assert not re.search("trial|with_parameters", str(report))
    assert "in the deployment's constructor" in " ".join(str(reports[-1]).split())
