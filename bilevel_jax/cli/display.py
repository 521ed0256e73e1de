"""What the terminal shows. Text from users and models is printed as text, never as markup."""

import json
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from envs_jax.common.terminal import format_rows, print_message


def show_summary(summary: dict[str, Any]) -> None:
    """Prints the result of `train` or `resume`."""
    if "iterations" not in summary:  # That of a sweep that a signal stopped.
        print_message(f"Stopped by {summary['stopped_by']}. The same command continues.")
        return
    directory = shlex.quote(summary["folder"])
    reached = "not yet"
    if summary["episodes_to_95"] is not None:
        reached = f"after {summary['episodes_to_95']} episodes and {summary['seconds_to_95']:.0f} s"
    trained = "{iterations} iterations, {episodes} episodes, {wall_seconds:.0f} s"
    source, is_alone = summary["thoughts"], summary["evaluation_thoughts"] == "none"
    inputs = [f"with thoughts: {source}", "with no thoughts"]
    own_input, other_input = inputs[::-1] if is_alone else inputs
    rate = "{success_rate:.1%} (untrained {untrained_success_rate:.1%})".format_map(summary)
    other_rate = summary[f"success_rate_{'with' if is_alone else 'without'}_thoughts"]
    other_rows = [] if other_rate is None else [("", f"{other_rate:.1%} {other_input}")]
    if summary["best_iteration"] not in (None, summary["iterations"]):
        best = "{best_success_rate:.1%} at iteration {best_iteration}".format_map(summary)
        other_rows.append(("Best", f"{best} {own_input}"))
    if split := summary["split"]:
        other_rows.append(
            ("Levels", f"{split}. For a final figure: bilevel eval {directory} --split test")
        )
    rows = [
        ("Trained", trained.format_map(summary)),
        ("Success", f"{rate} {own_input}"),
        *other_rows,
        ("Reached 95%", reached),
        *_format_question_rows(summary),
        ("Results", summary["folder"]),
        ("Watch it", f"bilevel play {directory}"),
    ]
    if summary["stopped_by"]:
        rows[-1] = ("Go on", f"bilevel resume {directory}")
        rows.insert(0, ("Stopped", f"by {summary['stopped_by']}, and saved"))
    print_message("\n" + format_rows(rows))


def show_evaluation(result: dict[str, Any]) -> None:
    normalized = result["normalized_return"]
    scale = "" if normalized is None else f" (normalised {normalized:.3f})"
    setting = "iteration {iteration} on {env}, thoughts: {thoughts}".format_map(result)
    interval = "95% interval {:.1%} to {:.1%}".format(*result["success_interval"])
    rows = [
        ("Evaluated", f"{setting}, {'greedy' if result['greedy'] else 'sampled'}"),
        *([("Levels", "{split}: {level_count:,}".format_map(result))] if result["split"] else []),
        (
            "Success",
            "{success_rate:.1%} of {episodes} episodes".format_map(result) + f" ({interval})",
        ),
        ("Return", f"{result['mean_return']:.3f}{scale}"),
        ("Length", f"{result['mean_length']:.1f} steps"),
        *_format_question_rows(result),
        ("Stored", result["file"] or "no: the run's directory can't be written"),
    ]
    print_message(format_rows(rows))


def show_export(directories: Sequence[str]) -> None:
    for directory in directories:
        template = json.loads(Path(directory, "template.json").read_bytes())
        setting = "iteration {iteration}, thoughts: {thoughts}".format_map(template)
        print_message(f"{directory}\n  {setting}\n  {template['input']}")


def show_benchmark(result: dict[str, Any]) -> None:
    config, counts = result["config"], result["inputs"]
    model = config["model"] + " (random weights)" * result["random_weights"]
    device = "{devices} x {device}, {precision}, JAX {jax}".format_map(result)
    work = "{env}, {num_envs} environments x {rollout_steps} steps, {epochs} epochs"
    rows = [
        ("Device", f"{device}; peak {result['matrix_rate'] / 1e9:,.0f} GFLOP/s"),
        ("Work", f"{work.format_map(config)}, {model}"),
        *(
            (
                f"{policy.title()} inputs",
                f"{counts[f'{policy}_input_tokens']:.0f} tokens; "
                f"{counts[f'{policy}_scored_inputs']:,.0f} scored in a rollout, "
                f"{counts[f'{policy}_distinct_inputs']:,.0f} in a gradient step",
            )
            for policy in ("action", "prompt")
            if f"{policy}_distinct_inputs" in counts
        ),
    ]
    lines = [("", f"{'speed':>21}{'seconds':>10}{'of peak':>16}{'compile':>9}{'peak memory':>13}")]
    for stage in result["stages"]:
        share = f"{stage['matrix_share']:.0%}" if stage["matrix_share"] else ""
        cells = (
            f"{stage['rate']:12,.0f} {stage['unit'] + '/s':8}{stage['seconds']:10.3f}{share:>16}"
            f"{stage['compile_seconds']:7.1f} s{stage['peak_memory_bytes'] / 1e9:10.2f} GB"
        )
        lines.append((stage["stage"], cells))
    if len(result["scaling"]) > 1:
        lines += [
            (f"{point['num_envs']:,} environments", f"{point['rate']:12,.0f} steps/s")
            for point in result["scaling"]
        ]
    print_message(f"{format_rows(rows, 15)}\n\n{format_rows(lines, 23)}")


def show_json(result: dict[str, Any]) -> None:
    print(json.dumps(result, indent=2))


def show_episode(steps: Sequence[Any]) -> None:
    from bilevel_jax.runs.playing import format_outcome, format_step  # It imports JAX.

    for number, step in enumerate(steps, 1):
        grid_rows = [("", line) for line in step.grid.splitlines()]
        print_message(format_rows([*format_step(number, step), *grid_rows]))
    print_message(format_outcome(steps))


def show_environments(environments: Sequence[dict[str, Any]]) -> None:
    for description in environments:
        flags = (f"--{name.replace('_', '-')}" for name in description["options"])
        details = "runs on the host, and needs the extra of its name"
        if "actions" in description:
            counts = (
                f"{len(description['actions'])} actions, {len(description['questions'])} questions"
            )
            sources = ", ".join(description["thoughts"])
            details = f"{counts}, at most {description['time_limit']} steps; thoughts: {sources}"
        rows = [(description["name"], description["summary"]), ("", details), ("", " ".join(flags))]
        print_message(format_rows(rows, 22))


def _format_question_rows(result: dict[str, Any]) -> list[tuple[str, str]]:
    shares = list(zip(result["question_shares"], result["questions"], strict=False))  # Or none.
    if shares and (remainder := 1 - sum(result["question_shares"])) > 1e-9:
        shares.append((remainder, "(no thought)"))
    return [
        ("" if index else "Asked", f"{share:4.0%}  {question}")
        for index, (share, question) in enumerate(shares)
    ]
