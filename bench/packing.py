"""Compares packing documents of uneven length with loading fixed-length rows, and with Grain."""

import sys

from bench.generate import prepare
from bench.loaders import GRAIN, SHMLOADER
from bench.report import Target, publish, table
from bench.rounds import Rounds, add_trial_arguments, make_parser
from bench.workloads import DOCUMENTS, SEQUENCE_LENGTH, TOKENS


def main() -> int:
    parser = make_parser(__doc__)
    add_trial_arguments(parser)
    arguments = parser.parse_args()
    documents, tokens = DOCUMENTS.scaled(arguments.scale), TOKENS.scaled(arguments.scale)
    prepare(documents)
    prepare(tokens)

    rounds = Rounds(arguments)
    rounds.run([(documents, SHMLOADER), (tokens, SHMLOADER), (documents, GRAIN)])

    # Both workloads give rows of SEQUENCE_LENGTH tokens, so ratios of rows are ratios of tokens.
    packed = (documents.name, SHMLOADER.name)
    targets = [
        Target(f"packed tokens/s to {what}", rounds.ratio(packed, other), "at least", limit)
        for what, other, limit in (
            ("fixed-length rows", (tokens.name, SHMLOADER.name), 0.7),
            ("Grain's ConcatThenSplitIterDataset", (documents.name, GRAIN.name), 5.0),
        )
        if packed in rounds.trials and other in rounds.trials
    ]
    rates = [(k[0], rounds.label(k), rounds.median(k) * SEQUENCE_LENGTH) for k in rounds.trials]
    sections = [table(("workload", "loader", "tokens/s"), rates), *rounds.notes()]
    publish("packing", sections, targets, rounds.figures())
    return 1 if rounds.failed else 0


if __name__ == "__main__":
    sys.exit(main())
