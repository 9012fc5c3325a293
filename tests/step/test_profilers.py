"""Beside any other profiler, in any order and on either thread, the program lives."""

import pytest

ORDERS = """
    import itertools, warnings, torch, closure_probe as cp
    from concurrent.futures import ThreadPoolExecutor
    from torch.profiler import profile, schedule
    warnings.simplefilter("ignore")

    def check(places, run, **options):
        "Our trace begins before one of their moves, and ends before the same or a later one."
        seen = []
        when = schedule(wait=1, warmup=1, active=1, repeat=1)
        theirs = profile(schedule=when, on_trace_ready=lambda p: seen.extend(p.events()), **options)
        trace = cp.trace_memory()
        for place, move in enumerate([theirs.start, *[theirs.step] * 3, theirs.stop]):
            if place == places[0]:
                trace.__enter__()
                torch.ones(2**18)
            if place == places[1]:
                trace.__exit__(None, None, None)
            run(lambda: (move(), torch.ones(1).cos()))
        assert "aten::cos" in {event.name for event in seen}, places
        assert trace.gaps or trace.peak_bytes >= 2**20, places
        with cp.trace_memory() as trace:
            torch.ones(2**18)
        assert (trace.gaps, trace.peak_bytes) == ((), 2**20), places

    with ThreadPoolExecutor(1) as thread:
        for places in itertools.combinations_with_replacement(range(5), 2):
            for run in (lambda move: move(), lambda move: thread.submit(move).result()):
                check(places, run)
                check(places, run, acc_events=True)
"""


@pytest.mark.slow
def test_every_order_on_one_thread_and_on_two(script):
    script(ORDERS)


@pytest.mark.slow
def test_emit_itt_works_inside_and_around_a_trace(script):
    script("""
        import torch, closure_probe as cp
        for order in (1, -1):
            trace = cp.trace_memory()
            first, second = [trace, torch.autograd.profiler.emit_itt()][::order]
            with first, second:
                torch.ones(1)
            assert "Another profiler" in trace.gaps[0]
    """)


@pytest.mark.slow
def test_a_first_trace_in_a_thread_prints_nothing(script):
    done = script("""
        import threading, torch, closure_probe as cp
        thread = threading.Thread(target=cp.trace_memory(lambda: torch.ones(1)))
        thread.start(), thread.join()
    """)
    assert done.stderr == ""


@pytest.mark.slow
@pytest.mark.integration
def test_lightnings_profiler(script):
    pytest.importorskip("lightning")
    script("""
        import lightning, torch, closure_probe as cp
        from lightning.pytorch.profilers import PyTorchProfiler

        class Model(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.net = torch.nn.Linear(4, 1)

            @cp.trace_memory
            def training_step(self, batch, index):
                return self.net(batch).sum()

            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters())

        def fit():
            profiler = PyTorchProfiler(dirpath=".", row_limit=-1)
            trainer = lightning.Trainer(max_epochs=1, profiler=profiler, logger=False)
            trainer.fit(Model(), torch.utils.data.DataLoader(torch.ones(9, 4)))
            assert "aten::" in profiler.summary()

        fit(), cp.trace_memory(fit)()
    """)
