"""Handlers for Ray Serve, which pickles a deployment several times before it deploys it.

Where one of those pickles fails, our error takes the place of Ray's. Size is judged at `.bind()`,
or at the latest when the deployment is deployed.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

from closure_probe.advice.tips import FATAL_CODES
from closure_probe.capture.objects.wrappers import carrier, layers, name_of
from closure_probe.capture.sizing.counter import count
from closure_probe.capture.sizing.reducer import Reducer
from closure_probe.capture.sizing.skeleton import FirstPass
from closure_probe.cluster.entry_point import EntryPoint
from closure_probe.compat import ray_core, ray_libraries
from closure_probe.errors import UnpicklableCaptureError
from closure_probe.guards import notices
from closure_probe.guards.decision import decide
from closure_probe.guards.examination import examine
from closure_probe.guards.session import SESSION
from closure_probe.report import Report
from closure_probe.routes import APP, DEPLOYMENT, ONE_MESSAGE, Route
from closure_probe.sizes import format_size

SERVE = EntryPoint("Serve", "ray.serve", ray_libraries.CONFIG_NAMES)


@SERVE.intercepts("ray.serve.api:ingress")
def _ingress(ingress: Any, /, *args: Any, **options: Any) -> Any:
    decorate, app = ingress(*args, **options), next(iter([*args, *options.values()]), None)

    def explaining(*args: Any, **options: Any) -> Any:
        with _explained(carrier({"app": app}), APP, "serve.ingress"):
            return decorate(*args, **options)

    return explaining


@SERVE.intercepts(ray_libraries.PICKLING)
def _pickle(create: Any, cls: Any, /, deployment_def: Any, *args: Any, **options: Any) -> Any:
    given = dict(zip(("init_args", "init_kwargs"), args, strict=False)) | options
    bound = given.get("init_args"), given.get("init_kwargs")
    is_valid = type(bound[0]) in (tuple, list, type(None)) and type(bound[1] or {}) is dict
    with _explained(ray_libraries.bound(deployment_def, *bound) if is_valid else None, DEPLOYMENT):
        return create(cls, deployment_def, *args, **options)


@SERVE.intercepts("ray.serve.deployment:Deployment.bind")
def _bind(bind: Any, deployment: Any, /, *args: Any, **kwargs: Any) -> Any:
    code = ray_libraries.bound(deployment.func_or_class, args, kwargs)
    if not _is_watched(code):
        return bind(deployment, *args, **kwargs)
    first_pass = FirstPass.closed()
    with _explained(code, DEPLOYMENT), first_pass.record.listening():  # Serve pickles it here
        application = bind(deployment, *args, **kwargs)
    with first_pass.record.applied():
        size = _size_unless_composed(code)
    if size is not None:
        decide(code, DEPLOYMENT, first_pass=first_pass)
        SESSION.bound.add((_name(code), size))
    return application


@SERVE.intercepts(ray_libraries.DEPLOY)
def _deploy(deploy: Any, /, name: str, replica_config: Any, *args: Any, **options: Any) -> Any:
    if _is_watched(code := ray_libraries.deployed_code(replica_config)):
        size = ray_libraries.pickled_size(replica_config)
        # Serve pickles the parts apart, and has copied them since `.bind()`. Some bytes differ.
        sizes = (known for bound, known in SESSION.bound.copy() if bound == _name(code))
        if not any(abs(known - size) <= max(size // 100, 2000) for known in sizes):
            decide(code, DEPLOYMENT, is_pickled_next=False)
        _add_to_the_others(name, size)
    return deploy(name, replica_config, *args, **options)


def _add_to_the_others(name: str, size: int) -> None:
    SESSION.deployed[name] = size
    if size < ONE_MESSAGE.refused_bytes <= (total := sum(SESSION.deployed.values())):
        headline = (
            f"The deployments {', '.join(SESSION.deployed)} take {format_size(total)} together. "
            f"{DEPLOYMENT.context} Load their weights in their constructors."
        )
        notices.warn_of_size(headline, None)


@contextlib.contextmanager
def _explained(code: Any, route: Route, name: str | None = None) -> Iterator[None]:
    """If the block raises, and something in `code` cannot travel, raise an error that names it."""
    try:
        yield
    except UnpicklableCaptureError:
        raise
    except Exception as error:
        report = _report_on(code, route, name)
        found = [f for f in report.findings if f.code in FATAL_CODES] if report else []
        if report is None or not found:
            raise
        verb = "pickle" if found[0].code == "unpicklable" else "load its copy of"
        headline = f"Ray cannot {verb} {notices.listed(report.paths_with(found[0].code))}."
        if route is not APP:
            headline += notices.ONLY_IF_PORTABLE
        raise UnpicklableCaptureError(headline, report) from error


def _report_on(code: Any, route: Route, name: str | None) -> Report | None:
    """The report, which the listeners get too. None if nobody wants one, or if measuring fails."""
    if not _is_watched(code) or not (terms := SESSION.terms_for(code)):
        return None
    try:
        report = examine(code, route, terms.settings, first_pass=FirstPass()).report
    except Exception:
        return None  # Ray's own error then stands
    report = dataclasses.replace(report, name=name or report.name)
    for listener in terms.listeners:
        listener(report)
    return report


def _size_unless_composed(code: Any) -> int | None:
    """None if it holds other applications. Those become small handles only as it is deployed."""
    inner: list[object] = []

    def note(obj: object) -> bool:
        if ray_libraries.is_application(obj):
            inner.append(obj)
        return bool(inner)

    with contextlib.suppress(Exception), ray_core.dry_run():
        size = count(code, Reducer(), note)
        return None if inner else size
    return None


def _is_watched(code: Any) -> bool:
    return callable(code) and not ray_core.is_rays_own(code) and SESSION.terms_for(code) is not None


def _name(code: Any) -> str:
    return name_of(layers(code)[-1])
