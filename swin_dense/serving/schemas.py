"""The API's parameters and answers, from which its OpenAPI description is made."""

from typing import Any

from pydantic import BaseModel, ConfigDict, Field


class PredictQuery(BaseModel):
    model_config = ConfigDict(extra="forbid")

    score_thr: float | None = Field(
        None, ge=0, le=1, description="a detector's lowest score (default: the server's)"
    )
    picture: bool = Field(False, description="also return the image with the result drawn on it")


class _Answer(BaseModel):
    model_config = ConfigDict(extra="forbid")


class _Entry(_Answer):
    file: str | None = Field(description="the file's name in a form; null for a plain body")
    width: int
    height: int
    picture: str = Field("", description="a JPEG as a data URL, if it was asked for")


class _OfClass(_Answer):
    name: str = Field(alias="class")
    label: int = Field(description="the class's index in `classes` of GET /model")


class Mask(_Answer):
    """COCO's run-length encoding, as `pycocotools.mask.decode` takes it."""

    size: tuple[int, int] = Field(description="height and width")
    counts: str


class ScoredClass(_OfClass):
    score: float


class Detection(ScoredClass):
    box: tuple[float, float, float, float] = Field(description="x0, y0, x1, y1 in pixels")
    mask: Mask | None = Field(None, description="left out by a model that predicts only boxes")


class Region(_OfClass):
    pixels: int


class Segment(Detection):
    is_thing: bool
    pixels: int


class Detections(_Entry):
    """A detector's answer."""

    detections: list[Detection] = Field(description="best first")


class Segmentation(_Entry):
    """A segmentor's answer."""

    label_map: str = Field(description="a PNG of each pixel's label, as a data URL")
    regions: list[Region]


class Panoptic(_Entry):
    """A panoptic model's answer."""

    segments: list[Segment] = Field(description="surest first; their masks do not overlap")


class Classification(_Entry, ScoredClass):
    """A classifier's answer."""

    top: list[ScoredClass]


class Limits(_Answer):
    max_body_mb: float
    max_megapixels: float
    max_queue: int


class Model(_Answer):
    name: str
    task: str
    classes: list[str]
    score_thr: float | dict[str, float] | None = Field(description="one, or one for each class")
    colours: list[tuple[int, int, int]] = Field(description="RGB, by label; repeated past 256")
    limits: Limits


class Error(_Answer):
    detail: str = Field(description="the cause and the remedy")


Prediction = Detections | Segmentation | Panoptic | Classification

_FILE = {"type": "string", "format": "binary"}
IMAGE_BODY = {
    "required": True,
    "content": {
        "multipart/form-data": {
            "schema": {"type": "object", "properties": {"file": _FILE}, "required": ["file"]}
        },
        "application/octet-stream": {"schema": _FILE},
    },
}
PREDICT_ANSWERS: dict[int | str, dict[str, Any]] = {
    200: dict(model=Prediction, description="An entry of `predictions.json`"),
    400: dict(model=Error, description="Not an image that this model can read"),
    401: dict(model=Error, description="The token is missing or wrong"),
    403: dict(model=Error, description="Sent by another site's page, or to another name"),
    408: dict(model=Error, description="The upload took too long"),
    413: dict(model=Error, description="Too many bytes or pixels"),
    503: dict(model=Error, description="The queue is full; see `Retry-After`"),
}
