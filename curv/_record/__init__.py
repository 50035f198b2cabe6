"""Reading a script's training loop into logs, without changing it.

`start`, `settings`, `imports` and `children` run before the script has imported torch, so they must not import it.
"""
