"""The functional core: the algorithm, its estimators and losses, the learner and evaluation."""
