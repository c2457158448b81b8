"""Extracts only the metrics of a step's result, so that a study's results can be shared without its data."""

from statistics import fmean

from ..analysis.probes.ranking import ALL_WORDS
from ..analysis.tables import Result
from ..metrics import Bleu
from ..preparation import is_synthetic
from ..results import TIMINGS

PROMPT_RANK = 5


def _extract_delta_scores(result: Result) -> Result:
    gaps = {row["name"]: row["gap"] for row in result["classes"]}
    scores = {"gap": gaps[ALL_WORDS], "object_gap": gaps.get("object"), "stop_gap": gaps.get("stop")}
    return scores | {"word_loss": result["metrics"]["loss_with_image"]}


def _extract_prompt_scores(result: Result) -> Result:
    """Return the mean precision over the prompts."""

    def compute_precision(condition: str) -> float | None:
        curves = [prompt["curves"][condition]["precision"] for prompt in result["prompts"]]
        return 100 * fmean(curve[PROMPT_RANK - 1] for curve in curves) if len(curves[0]) >= PROMPT_RANK else None

    return {f"precision_{condition}": compute_precision(condition) for condition in ("image", "swapped", "commonest")}


PROBES = {"delta-image-loss": _extract_delta_scores, "prompts": _extract_prompt_scores}


def extract_scores(result: Result) -> Result:
    if "probe" in result:
        ablation = result.get("settings", {}).get("without")
        return {"scores": PROBES[result["probe"]](result)} | ({"without": ablation} if ablation else {})
    scores = {name: value for name, value in result["metrics"].items() if not name.endswith(TIMINGS)}
    summary: Result = {"scores": scores}
    if arguments := result.get("training_arguments"):
        summary["precision"] = next((name for name in ("bf16", "fp16") if arguments[name]), "fp32")
        summary["synthetic"] = is_synthetic(result["data"])
        summary["text_only"] = bool(result["model"].get("text_only"))
    if Bleu.key in result["metrics"]:  # A training run's key is "eval_bleu".
        (_, language), form = result["settings"]["languages"], result["settings"]["text_form"]
        texts = ([example[column] for example in result["examples"]] for column in ("translation", "reference"))
        columns = zip(*Bleu(language, form).compute_statistics(*texts), strict=True)
        summary["bleu_counts"] = [" ".join(map(str, column)) for column in columns]  # One JSON line per column.
        summary["signatures"] = {name: score["signature"] for name, score in result["scores"].items()}
    return summary
