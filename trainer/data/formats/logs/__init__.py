"""Read the logs and trajectories of coding agents as conversations. docs/guides/agent-logs.md describes how."""
