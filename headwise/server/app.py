"""The routes: UDPipe's /models and /process, and a page at /."""

import asyncio
import base64
from collections.abc import AsyncGenerator
from urllib.parse import parse_qsl

from fastapi import FastAPI, Request
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import HTMLResponse, JSONResponse, PlainTextResponse, Response
from starlette.exceptions import HTTPException
from starlette.formparsers import MultiPartException, MultiPartParser

from headwise.evaluation.templates import render_page
from headwise.parser import Parser
from headwise.server.jobs import Job, JobQueue
from headwise.server.udpipe import ProcessRequest
from headwise.system.errors import HeadwiseError
from headwise.trees.sentence import Sentence

MAX_REQUEST_SIZE = 4 * 2**20  # bytes
MAX_DRAWN_SENTENCES = 100
CONTENT_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:; form-action 'self'"


def create_app(parser: Parser, model_name: str) -> FastAPI:
    """A run of several languages is also served as de-NAME and so on, with the language fixed."""
    app = FastAPI(openapi_url=None)
    queue = JobQueue(parser)
    languages = parser.languages if len(parser.languages) > 1 else []
    language_by_model = {model_name: None} | {f"{code}-{model_name}": code for code in languages}
    has_segmenter = any(saved.metadata.segmenter for saved in parser.saved_models)
    components = ["tokenizer", "tagger", "parser"] if has_segmenter else ["tagger", "parser"]

    async def run_job(job: Job) -> tuple[list[Sentence], list[Sentence]]:
        return await asyncio.wrap_future(queue.submit_job(job))

    @app.api_route("/models", methods=["GET", "POST"])
    async def list_models() -> dict:
        return {"models": dict.fromkeys(language_by_model, components), "default_model": model_name}

    @app.api_route("/process", methods=["GET", "POST"])
    async def process_text(request: Request) -> Response:
        parameters = await _read_parameters(request)
        process_request = ProcessRequest(parameters)
        name = _match_model(parameters.get("model") or model_name, list(language_by_model))
        job = await run_in_threadpool(process_request.create_job, language_by_model[name])
        result = await run_in_threadpool(process_request.format_result, *await run_job(job))
        return JSONResponse({"model": name, "acknowledgements": [], "result": result})

    @app.api_route("/", methods=["GET", "POST"])
    async def show_page(request: Request) -> Response:
        parameters = await _read_parameters(request)
        text = parameters.get("data", "")
        language = parameters.get("language") or None
        sentences: list[Sentence] = []
        error = ""
        try:
            steps = dict.fromkeys(["tokenizer", "tagger", "parser"], "")
            _, sentences = await run_job(
                ProcessRequest({"data": text} | steps).create_job(language)
            )
        except HeadwiseError as failure:
            error = str(failure)
        conllu = "".join(f"{sentence}\n" for sentence in sentences)
        page = render_page(
            "index.html",
            model_name=model_name,
            languages=languages,
            language=language,
            text=text,
            error=error,
            sentences=sentences,
            max_sentences=MAX_DRAWN_SENTENCES,
            conllu=base64.b64encode(conllu.encode()).decode(),
        )
        headers = {"Content-Security-Policy": CONTENT_POLICY}
        return HTMLResponse(page, 400 if error else 200, headers)

    @app.exception_handler(HeadwiseError)
    @app.exception_handler(MultiPartException)
    async def report_invalid_request(request: Request, error: Exception) -> Response:
        return PlainTextResponse(f"{error}\n", 400)

    @app.exception_handler(HTTPException)
    async def report_http_error(request: Request, error: HTTPException) -> Response:
        return PlainTextResponse(f"{error.detail}\n", error.status_code)

    return app


class _InMemoryMultiPartParser(MultiPartParser):
    spool_max_size = MAX_REQUEST_SIZE  # so that an uploaded file is never written to disk


async def _read_parameters(request: Request) -> dict[str, str]:
    """Merge the query string and the body. An invalid byte is rejected when the text is read."""
    _validate_size(int(request.headers.get("content-length", 0)))
    parameters = _parse_query(request.scope["query_string"])
    if not request.headers.get("content-type", "").startswith("multipart/form-data"):
        return parameters | _parse_query(b"".join([chunk async for chunk in _read_body(request)]))

    body = _read_body(request)
    form = await _InMemoryMultiPartParser(
        request.headers, body, max_part_size=MAX_REQUEST_SIZE
    ).parse()
    for name, value in form.items():
        if isinstance(value, str):
            parameters[name] = value
        else:  # an uploaded file
            parameters[name] = (await value.read()).decode(errors="surrogateescape")
    await form.close()
    return parameters


async def _read_body(request: Request) -> AsyncGenerator[bytes, None]:
    """A chunked request has no Content-Length, so count as it arrives."""
    size = 0
    async for chunk in request.stream():
        size += len(chunk)
        _validate_size(size)
        yield chunk


def _parse_query(query: bytes) -> dict[str, str]:
    text = query.decode(errors="surrogateescape")
    return dict(parse_qsl(text, keep_blank_values=True, errors="surrogateescape"))


def _validate_size(size: int) -> None:
    if size > MAX_REQUEST_SIZE:
        raise HTTPException(413, f"the request exceeds the limit of {MAX_REQUEST_SIZE >> 20} MB.")


def _match_model(prefix: str, names: list[str]) -> str:
    """A model may be named by any hyphen-separated prefix."""
    for name in names:
        if f"{name}-".startswith(f"{prefix}-"):
            return name
    raise HeadwiseError(f"the model {prefix!r:.80} does not exist. /models lists those that do.")
