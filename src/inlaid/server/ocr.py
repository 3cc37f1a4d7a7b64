"""`POST /v1/ocr`, in Mistral's shapes."""

import base64
import io
from collections.abc import Generator
from contextlib import closing
from typing import Annotated, Literal

import PIL.Image
from pydantic import Field, Tag
from starlette.responses import Response

from inlaid import progress
from inlaid.core import client
from inlaid.documents import geometry, markdown
from inlaid.errors import InlaidError
from inlaid.media import Document, limits
from inlaid.media.document.selection import read_range
from inlaid.results import Block
from inlaid.server.errors import ApiError, json_response
from inlaid.server.events import EventResponse
from inlaid.server.formatters import Json
from inlaid.server.jobs import Preparer
from inlaid.server.schemas import ByJsonType, ImageUrl, Strict, Text
from inlaid.server.warnings import warnings_field
from inlaid.tasks import read
from inlaid.tasks.service import Service

Indices = Annotated[
    list[Annotated[int, Field(ge=0)]],
    Field(fail_fast=True, max_length=limits.DOCUMENT_PAGES),
    Tag("<list>"),
]

CORNERS = ("top_left_x", "top_left_y", "bottom_right_x", "bottom_right_y")
# Mistral's type for each kind of block that is not its `text`.
TYPES = {
    **{kind: kind for kind in ("title", "caption", "code", "table")},
    "section_header": "title",
    "formula": "equation",
    "list_item": "list",
    "page_header": "header",
    "page_footer": "footer",
}


class OcrDocument(Strict):
    type: Literal["document_url", "image_url"] = Field("document_url", description="Ignored.")
    document_url: str | None = None
    image_url: Annotated[Text | Annotated[ImageUrl, Tag("<dict>")], ByJsonType] | None = None
    document_name: str | None = None


class OcrRequest(Strict):
    model: str | None = Field(None, description="By default, the first that writes DocTags.")
    document: OcrDocument
    pages: Annotated[Text | Indices, ByJsonType] | None = Field(None, description="From 0.")
    include_image_base64: bool = False
    image_limit: int | None = Field(None, ge=0)
    image_min_size: int = Field(0, ge=0)
    table_format: Literal["markdown", "html"] | None = None
    include_blocks: bool = False
    # Running heads and feet are always given apart from the Markdown.
    extract_header: bool = False
    extract_footer: bool = False
    id: str | None = None
    stream: bool = Field(False, description="Sends each page as an event, when it has been read.")
    include_page_image: bool = False


async def answer_ocr(body: OcrRequest, name: str, service: Service, preparer: Preparer) -> Response:
    given = body.document
    urls = [getattr(url, "url", url) for url in (given.document_url, given.image_url) if url]
    if len(urls) != 1:
        raise ApiError(400, "document needs a document_url or an image_url", param="document")
    file: Json = {"file_data": urls[0], "filename": given.document_name}
    await preparer.resolve_media([{"content": [{"type": "file", "file": file}]}])
    document = Document(file["url"], _numbered_from_1(body.pages))

    def written() -> Generator[Json]:
        writer, report = _PageWriter(body), progress.callback.get()
        report("Reading pages", 0, 0)
        with closing(read.scans(service, [document])) as scans:
            for scan in scans:
                if isinstance(scan, InlaidError):
                    raise scan
                report("Reading pages", scan.index + 1, scan.count)
                yield writer.page(scan) | warnings_field(scan.page.warnings)

    if body.stream:
        return EventResponse(written())

    def answer() -> Response:
        pages = list(written())
        warnings = [line for page in pages for line in page.pop("warnings", ())]
        whole = {"model": name, "pages": pages, "usage_info": {"pages_processed": len(pages)}}
        return json_response(whole | warnings_field(warnings))

    return await client.in_thread(answer)


def _numbered_from_1(pages: str | list[int] | None) -> str | list[int] | None:
    if not isinstance(pages, str):
        return [index + 1 for index in pages] if pages else None
    try:
        ranges = [read_range(text) for text in pages.split(",")]
    except ValueError:
        raise ApiError(400, "pages count from 0, as in '0,2-4'", param="pages") from None
    return ",".join(f"{first + 1}-{'' if last is None else last + 1}" for first, last in ranges)


def _data_url(picture: PIL.Image.Image) -> str:
    picture.save(file := io.BytesIO(), "JPEG", quality=90)
    return f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"


class _PageWriter:
    """Numbers the images and tables through all the pages of a response."""

    def __init__(self, body: OcrRequest) -> None:
        self._body = body
        self._images = self._tables = 0

    def page(self, scan: read.Scan) -> Json:
        blocks, rendered = scan.page.blocks, scan.rendered
        width, height = size = rendered.picture.size if rendered else (0, 0)
        corners = {
            index: dict(zip(CORNERS, geometry.in_pixels(block.box, size), strict=True))
            for index, block in enumerate(blocks)
            if block.box
        }
        images: dict[int, Json] = {
            i: image | corners[i] for i, crop in scan.figures() if (image := self._image(crop))
        }
        is_apart = self._body.table_format
        tables = {i: self._table(b) for i, b in enumerate(blocks) if b.kind == "table" and is_apart}
        links = {index: entry["id"] for index, entry in (images | tables).items()}

        def described(index: int) -> Json:
            kind = "image" if index in images else TYPES.get(blocks[index].kind, "text")
            link = {f"{kind}_id": links[index]} if index in links else {}
            return {"type": kind, "content": blocks[index].text, **corners[index], **link}

        def texts(kind: str) -> str | None:
            return "\n".join(block.text for block in blocks if block.kind == kind) or None

        dpi = round(rendered.dpi or 72) if rendered else 0
        return {
            "index": scan.page.number - 1,
            "markdown": markdown.to_markdown(blocks, links),
            "images": list(images.values()),
            "tables": list(tables.values()),
            "header": texts("page_header"),
            "footer": texts("page_footer"),
            "dimensions": {"dpi": dpi, "width": width, "height": height} if rendered else None,
            "blocks": list(map(described, corners)) if self._body.include_blocks else None,
            "complete": scan.page.complete,
        } | self._page_image(scan)

    def _page_image(self, scan: read.Scan) -> Json:
        if not (self._body.include_page_image and scan.rendered):
            return {}
        return {"page_image": _data_url(geometry.turned(scan.rendered.picture, scan.turns))}

    def _image(self, crop: PIL.Image.Image) -> Json | None:
        body = self._body
        if min(crop.size) < body.image_min_size or self._images == body.image_limit:
            return None
        image: Json = {"id": f"img-{self._images}.jpeg"}
        self._images += 1
        if body.include_image_base64:
            image["image_base64"] = _data_url(crop)
        return image

    def _table(self, block: Block) -> Json:
        is_html = self._body.table_format == "html"
        name = f"tbl-{self._tables}.{'html' if is_html else 'md'}"
        self._tables += 1
        content = markdown.html_table(block.cells) if is_html else markdown.to_markdown([block])
        return {"id": name, "content": content, "format": self._body.table_format}
