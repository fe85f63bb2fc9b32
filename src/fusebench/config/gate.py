"""When a variant's output counts as wrong."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, ValidationInfo, model_validator

from fusebench.config.base import ONE_OR_MANY, FunctionReference, Model, Params, Text, checks_files, problem
from fusebench.config.kind import Kind, kinds
from fusebench.config.signatures import check_call
from fusebench.config.validation import validate_within


class Quality(Model):
    function: FunctionReference
    """`file.py:name`, called with the reference's output and the variant's. It returns one number."""
    params: Params = Field(default_factory=dict)
    """Keyword arguments of the function."""
    min: float | None = None
    """The variant is wrong below this, as for top-1 agreement or PSNR."""
    max: float | None = None
    """The variant is wrong above this, as for a rise of the loss."""

    @model_validator(mode="after")
    def _check(self, info: ValidationInfo) -> "Quality":
        if self.min is None and self.max is None:
            raise problem("a quality function needs a limit: 'min' or 'max'.")
        if self.min is not None and self.max is not None and self.min > self.max:
            raise problem("'min' is above 'max', so nothing could pass.", "min")
        if checks_files(info):
            check_call(self.function, 2, self.params, key="function")
        return self


class Evaluate(Model):
    function: FunctionReference
    """`file.py:name`, called with the module. It returns a score for each example; higher is better."""
    params: Params = Field(default_factory=dict)
    """Keyword arguments of the function."""
    max_drop: float = Field(ge=0, allow_inf_nan=False)
    """The variant is wrong if its mean score is lower than the baseline's by more than this."""

    @model_validator(mode="after")
    def _check(self, info: ValidationInfo) -> "Evaluate":
        if checks_files(info):
            check_call(self.function, 1, self.params, key="function")
        return self


class Criteria(Model):
    """What an output must meet. In a variant, a key that is left out is taken from the benchmark's."""

    max_relative_l2: float | None = Field(None, ge=0)
    """The largest relative L2 error of any output. By default it follows the measured rounding."""
    min_cosine: float | None = Field(None, ge=-1, le=1)
    """A further gate: the least cosine similarity of any output."""
    max_abs_error: float | None = Field(None, ge=0)
    """A further gate: the largest absolute error of any element."""
    quality: Annotated[list[Quality] | None, ONE_OR_MANY] = None
    """Functions of your own, each with a limit."""
    evaluate: Evaluate | None = None
    """Your own measure of the task, taken once on each side and never timed."""
    closeness: bool | None = None
    """false leaves the verdict to `quality`, `evaluate` and the limits below, as kind generate does."""
    max_kl: float | None = Field(None, gt=0)
    """For generate and server: the largest mean KL divergence, in nats. By default it follows the noise."""
    min_top1: float | None = Field(None, ge=0, le=1)
    """For generate and server: the least share of tokens on which both sides would choose the same."""
    max_perplexity_ratio: float | None = Field(None, ge=1)
    """For kind generate: the largest perplexity on the baseline's tokens, as a multiple of the baseline's."""
    min_psnr_db: float | None = None
    """For kind pipeline: the least PSNR of any image or frame."""
    min_ssim: float | None = Field(None, ge=-1, le=1)
    """For kind pipeline: the least SSIM of any image or frame."""
    ignore: Annotated[list[Text] | None, ONE_OR_MANY] = None
    """Outputs that are not compared, such as `output.seconds`. `*` stands for any text."""


class Accuracy(Criteria):
    final_output: bool = True
    """Also run the whole job on each side, such as all denoising steps, and compare its output."""
    calls: int | None = Field(None, ge=1, le=1000)
    """How many calls in a row are compared. By default, up to 24 in about 3 s."""
    find_module: bool = True
    """If the first call is wrong, load both sides once more to name the module where they part."""
    only: bool = False
    """Check the accuracy, and time nothing. `tune` and `bisect` ignore it."""

    @property
    def has_limits(self) -> bool:
        """Tells whether the user has said what quality is enough."""
        built_in = any(getattr(self, key) is not None for kind in kinds().values() for key in kind.limits)
        return bool(self.quality or self.evaluate or built_in)

    def has_figures(self, kind: Kind) -> bool:
        """Tells whether anything judges the output, even without closeness."""
        return self.has_limits or kind.forced_tokens

    def by_closeness(self, kind: Kind) -> bool:
        if self.closeness is not None:
            return self.closeness
        limits = (self.max_relative_l2, self.min_cosine, self.max_abs_error)
        return not kind.forced_tokens or any(limit is not None for limit in limits)

    def check_kind(self, kind: Kind, *place: str | int) -> None:
        for name, owner in kinds().items():
            for key in owner.limits:
                if getattr(self, key) is not None and key not in kind.limits:
                    raise problem(f"only kind {name} takes this key. Use 'quality'.", *place, "accuracy", key)

    def of_variant(self, own: Criteria | str) -> "Accuracy":
        given = {} if isinstance(own, str) else dict(own)
        return self.model_copy(update={key: value for key, value in given.items() if value is not None})


def _word_or_criteria(value: Any, info: ValidationInfo) -> Any:
    """Validates either form here, so that a fault is reported once and not for each form."""
    if isinstance(value, Criteria) or value in ("check", "skip"):
        return value
    if not isinstance(value, dict):
        raise problem(
            f"'{value}' is not valid. Write check, skip, or limits such as {{max_relative_l2: 0.1}}."
        )
    return validate_within(Criteria, value, info)


VariantAccuracy = Annotated[Literal["check", "skip"] | Criteria, BeforeValidator(_word_or_criteria)]
