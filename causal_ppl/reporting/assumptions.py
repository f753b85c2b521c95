"""What each design takes on trust, in sentences."""

from collections.abc import Iterator

from causal_ppl.frames.schema import Roles


def unconfounded(roles: Roles) -> str:
    cause = "the instrument and the outcome" if roles.take_up else "treatment and outcome"
    return (
        "No check can show that the covariates come before treatment, or that they hold every "
        f"common cause of {cause}. The results assume both."
    )


def of_design(roles: Roles) -> Iterator[str]:
    for own in roles.follow_ups:
        yield (
            f"Among subjects with the same covariates and treatment, those whose {own.outcome} is "
            "censored have the same prospects as those who are still followed. Nothing after "
            f"{own.horizon:,.6g} counts."
        )
        yield (
            "Single subjects' effects also assume that each one's hazard is proportional to a "
            "shared baseline. Averages need either that or the model of censoring to be right."
        )
    if roles.missing_at_random:
        yield (
            "Outcomes are missing at random: among subjects with the same covariates and "
            "treatment, the missing ones are like the recorded ones. The data cannot test this."
        )
    if roles.take_up:
        instrument, treatment = roles.treatment, roles.take_up.source
        yield f"Exclusion: {instrument} changes {roles.outcomes[0]} only by changing {treatment}."
        yield f"Monotonicity: {instrument} moves nobody's {treatment} the opposite way."
        yield (
            f"Effects are on compliers, whose {treatment} follows {instrument}; others may differ. "
            f"The checks of overlap, balance and confounding are of {instrument}."
        )
