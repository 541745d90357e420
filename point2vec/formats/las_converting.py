"""Writes a scan of another format as LAS or LAZ, with its classes."""

from pathlib import Path

import numpy as np

from point2vec.cloud import Cloud
from point2vec.errors import import_extra, require

_FINEST_STEP = 1e-4
_WITH_COLOR, _WITHOUT = 7, 6


def write_as_las(
    cloud: Cloud, target: Path, codes: np.ndarray, confidence: np.ndarray | None
) -> None:
    """Attributes that LAS has no place for become extra fields."""
    laspy = import_extra("laspy", "las", "writing LAS and LAZ")
    rest = {name: of for name, of in cloud.attributes.items() if of.dtype.kind in "biuf"}
    header = laspy.LasHeader(
        version="1.4", point_format=_WITH_COLOR if "color" in rest else _WITHOUT
    )
    low, high = cloud.points.min(0), cloud.points.max(0)
    header.offsets = ((low + high) / 2).round()
    header.scales = np.maximum(10 ** np.ceil(np.log10((high - low + 2) / 2**32)), _FINEST_STEP)
    scan = laspy.LasData(header)
    scan.x, scan.y, scan.z = cloud.points.T
    scan.classification = codes
    rest.pop("classification", None)
    if "color" in rest:
        scan.red, scan.green, scan.blue = _16_bits(rest.pop("color")).T
    if "intensity" in rest:
        scan.intensity = _16_bits(rest.pop("intensity"))
    if "returns" in rest:
        scan.return_number, scan.number_of_returns = rest.pop("returns").clip(max=15).T

    fields = {} if confidence is None else {"confidence": confidence.astype(np.float32)}
    for name, values in rest.items():
        columns = values.reshape(len(values), -1).T.astype(
            "u1" if values.dtype == bool else values.dtype
        )
        for index, column in enumerate(columns):
            own = name if len(columns) == 1 else f"{name}_{index}"
            is_taken = own in fields or own in scan.point_format.dimension_names
            fields[f"raw_{own}" if is_taken else own] = column
    for name, values in fields.items():
        require(len(name.encode()) <= 32, f"has the field {name}, whose name is too long for LAS.")
        kind = np.float32 if values.dtype == np.float16 else values.dtype
        scan.add_extra_dim(laspy.ExtraBytesParams(name, kind))
        scan[name] = values
    scan.write(target)


def _16_bits(shares: np.ndarray) -> np.ndarray:
    return (np.nan_to_num(shares) * 65535).round().astype(np.uint16)
