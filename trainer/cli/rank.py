"""What the supervisor has the launcher start. It answers signals before it imports anything slow."""

import sys

from trainer.launch.watch import Watch


def main() -> None:
    watch = Watch().start()
    if watch.mailbox is None:
        sys.exit("This module is started by `trainer train`. Under a launcher of your own, use `-m trainer train`.")
    from trainer.engine.job import Job
    from trainer.engine.rank import run_rank

    watch.exit(run_rank(Job.model_validate_json(watch.mailbox.job.read_bytes()), watch))


if __name__ == "__main__":
    main()
