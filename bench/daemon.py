"""Measures `shmloader serve`: what trainers gain by sharing it, and whether it outlasts churn."""

import sys

from bench.churn import measure_churn
from bench.report import publish
from bench.rounds import make_parser, positive
from bench.sharing import measure_sharing
from bench.workloads import TOKENS


def main() -> int:
    parser = make_parser(__doc__, minutes=20)
    parts = ["sharing", "churn"]
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts, help="to run")
    parser.add_argument("--trainers", type=positive(int), default=4, help="that share the cache")
    parser.add_argument("--epochs", type=positive(int), default=2, help="after the first")
    parser.add_argument("--clients", type=positive(int), default=32, help="at once, in the churn")
    parser.add_argument("--seconds", type=positive(float), default=300, help="of churn")
    arguments = parser.parse_args()

    results = {}
    if "sharing" in arguments.parts:
        workload = TOKENS.scaled(arguments.scale)
        results["sharing"] = measure_sharing(
            workload, arguments.trainers, arguments.epochs, arguments.repeats
        )
    if "churn" in arguments.parts:
        results["churn"] = measure_churn(arguments.clients, arguments.seconds)

    sections, targets, figures = zip(*results.values(), strict=True)
    every_target = [target for some in targets for target in some]
    by_part = dict(zip(results, figures, strict=True))
    publish("daemon", list(sections), every_target, by_part)
    return 1 if "churn" in by_part and by_part["churn"]["counts"]["wrong batches"] else 0


if __name__ == "__main__":
    sys.exit(main())
