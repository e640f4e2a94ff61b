"""How any step runs: planning, the runner, the workspace, deadlines, locks and failures."""
