from closure_probe.measuring import measure
