"""Embedding models that were compiled for AXERA's NPUs. Nothing here imports torch."""

from inlaid.npu.encoders import Encoded
from inlaid.npu.layout import PackageFiles
from inlaid.npu.package import Package

__all__ = ["Encoded", "Package", "PackageFiles"]
