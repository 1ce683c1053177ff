"""The server's routes: from an uploaded image to its entry of `predictions.json`."""

import asyncio
from collections.abc import Callable, Mapping
from functools import partial
from importlib.resources import files
from pathlib import Path
from typing import Annotated, Any

from fastapi import Depends, FastAPI, HTTPException, Query, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import JSONResponse
from fastapi.security import HTTPBearer
from fastapi_offline import FastAPIOffline
from PIL import Image
from starlette.datastructures import UploadFile
from starlette.requests import ClientDisconnect

from .. import __version__
from ..errors import DataError
from ..evaluation.pages import data_url
from ..images.colours import palette, to_picture
from ..images.reading import stated_shape
from ..results import Result, to_json
from ..tasks import TASKS
from ..tasks.base import Task
from . import schemas
from .batching import Batcher
from .guard import Guard
from .server import ServeOptions

_SLIDER_START = 0.05  # the lowest score that the page can show of a detector
_PREVIEW_SIDE = 1600
_PAGE_POLICY = (
    "default-src 'self'; img-src data:; style-src 'unsafe-inline'; frame-ancestors 'none'"
)


def create_app(batcher: Batcher, options: ServeOptions) -> FastAPI:
    predictor = batcher.predictor
    app = FastAPIOffline(title="swin-dense", version=__version__, redoc_url=None)
    app.add_middleware(
        Guard,
        host=options.host,
        token=options.token,
        private=("/model",),
        max_body_mb=options.max_body_mb,
        max_queue=options.max_queue,
    )
    # Guard checks the token. This only declares it, for the docs' Authorize button.
    token = [Depends(HTTPBearer(auto_error=False))] if options.token else []
    task, threshold = TASKS[predictor.task], predictor.score_thr

    async def answer(request: Request, entry_of: Callable[..., dict], **keywords: Any) -> Response:
        try:
            name, image = await _read_upload(request)
            await run_in_threadpool(_require_pixel_limit, image, options.max_megapixels)
            result = await _unless_hung_up(request, batcher.submit(image, **keywords))
            text = await run_in_threadpool(lambda: to_json(entry_of(task, result, name)))
        except ClientDisconnect:
            return Response(status_code=400)  # Nobody will read it.
        except DataError as error:
            raise HTTPException(400, str(error)) from None
        return Response(text, media_type="application/json")

    @app.post(
        "/predict",
        dependencies=token,
        responses=schemas.PREDICT_ANSWERS,
        openapi_extra={"requestBody": schemas.IMAGE_BODY},
    )
    async def predict(
        request: Request, query: Annotated[schemas.PredictQuery, Query()]
    ) -> Response:
        """Takes one image file, as the whole body or in a form. It takes no path and no URL."""
        keywords = {} if query.score_thr is None else dict(score_thr=query.score_thr)
        if keywords and threshold is None:
            raise HTTPException(400, f"`score_thr` does nothing in {predictor.task}. Leave it out.")
        return await answer(request, partial(_entry, picture=query.picture), **keywords)

    @app.post("/preview", include_in_schema=False)
    async def preview(request: Request) -> Response:
        if threshold is None:
            return await answer(request, partial(_preview, least_score=0), confidence=True)
        own = [*threshold.values()] if isinstance(threshold, Mapping) else [threshold]
        least = _SLIDER_START if min(own) >= _SLIDER_START else 0
        return await answer(request, partial(_preview, least_score=least), score_thr=least)

    @app.get("/model", dependencies=token, responses={200: dict(model=schemas.Model)})
    async def model() -> Response:
        """The model's task, classes and threshold, and the server's limits."""
        facts = dict(
            name=Path(options.model).absolute().name,
            task=predictor.task,
            classes=predictor.class_names,
            score_thr=threshold,
            colours=palette().tolist(),
            limits={name: getattr(options, name) for name in schemas.Limits.model_fields},
        )
        return Response(to_json(facts), media_type="application/json")

    @app.get("/health")
    async def health() -> dict[str, str]:
        """Answers once the model is loaded, also while the queue is full. It needs no token."""
        return {"status": "ok"}

    @app.get("/", include_in_schema=False)
    async def page() -> Response:
        content = files(__package__).joinpath("page.html").read_bytes()
        return Response(content, 200, {"Content-Security-Policy": _PAGE_POLICY}, "text/html")

    @app.get("/page.js", include_in_schema=False)
    async def script() -> Response:
        content = files(__package__).joinpath("page.js").read_bytes()
        return Response(content, media_type="text/javascript")

    @app.exception_handler(Exception)
    async def failure(request: Request, error: Exception) -> Response:
        """The framework logs the traceback, which may name this machine's files."""
        return JSONResponse({"detail": "The prediction failed. The server's log says why."}, 500)

    return app


async def _read_upload(request: Request) -> tuple[str | None, bytes]:
    """The file's name, if it has one, and its content."""
    # Any other type is the image itself: `curl --data-binary` calls it a URL-encoded form.
    if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        return None, await request.body()
    async with request.form(max_files=8, max_fields=8) as form:
        parts = [part for _, part in form.multi_items()]
        if len(parts) != 1 or not isinstance(parts[0], UploadFile):
            raise DataError(
                "The form must hold one image file and nothing else, as from `curl -F "
                "file=@photo.jpg`. No path or URL is read, and settings go in the query string."
            )
        return parts[0].filename, await parts[0].read()


def _require_pixel_limit(image: bytes, max_megapixels: float) -> None:
    """Reads only the header: a file of a few kilobytes can unpack to gigabytes."""
    height, width, channels = stated_shape(image)
    if height * width * max(1, channels / 4) > max_megapixels * 1e6:
        size = f"{width}x{height}" + (f" with {channels} channels" if channels > 4 else "")
        raise HTTPException(
            413,
            f"The image is {size}, past the limit of {max_megapixels:g} megapixels. "
            "Scale it down or cut it into tiles.",
        )


async def _unless_hung_up(request: Request, prediction: Any) -> Result:
    """Waits for the prediction, and takes it out of the queue if its client has gone."""
    result, hang_up = asyncio.wrap_future(prediction), asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([result, hang_up], return_when=asyncio.FIRST_COMPLETED)
        if result.done() or not prediction.cancel():  # A running one keeps its place in the queue.
            return await result
        raise ClientDisconnect
    finally:
        hang_up.cancel()


def _entry(task: Task, result: Result, name: str | None, *, picture: bool) -> dict[str, Any]:
    """As in `predictions.json`, with data URLs in place of the files beside it."""
    entry: dict[str, Any] = {"file": name}
    if picture:
        entry["picture"] = data_url(result.draw(), "JPEG", quality=90, subsampling=0)
    for key, image in task.label_images(result).items():
        entry[key] = data_url(image, "PNG", compress_level=1)
    return entry | result.to_dict()


def _preview(task: Task, result: Any, name: str | None, *, least_score: float) -> dict[str, Any]:
    """What the page draws from. It has the photo too, as a browser cannot show every format."""
    photo = to_picture(result.image)
    photo.thumbnail((_PREVIEW_SIDE, _PREVIEW_SIDE))
    entry = dict(file=name, photo=data_url(photo, "JPEG", quality=90), least_score=least_score)
    for key, layer in task.preview_layers(result).items():
        if isinstance(layer, Image.Image):
            layer = data_url(layer.resize(photo.size, Image.Resampling.NEAREST), "PNG")
        entry[key] = layer
    return entry | result.to_dict()
