"""The probes of `curv check`: extra backward passes through the script's own graph, on a few steps.

`tracer` notes what the forward pass does, and `passes` runs the extra passes once the script's own has succeeded.
`leak`, `mixing` and `terms` each answer one question from them, and `readers/probe_steps.py` chooses their steps.
"""
