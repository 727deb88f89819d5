"""Converts Arrow schemas to Spark's, since PySpark's own conversion is not public."""

from typing import Final

import pyarrow as pa
from pyspark.sql import types

_SCALARS: Final[dict[pa.DataType, types.DataType]] = {
    pa.bool_(): types.BooleanType(),
    pa.int8(): types.ByteType(),
    pa.int16(): types.ShortType(),
    pa.int32(): types.IntegerType(),
    pa.int64(): types.LongType(),
    pa.float32(): types.FloatType(),
    pa.float64(): types.DoubleType(),
    pa.string(): types.StringType(),
    pa.binary(): types.BinaryType(),
    pa.large_string(): types.StringType(),
    pa.large_binary(): types.BinaryType(),
}


def from_arrow_schema(schema: pa.Schema | pa.StructType) -> types.StructType:
    return types.StructType(
        [types.StructField(field.name, _from_arrow_type(field.type), field.nullable) for field in schema]
    )


def _from_arrow_type(arrow_type: pa.DataType) -> types.DataType:
    if pa.types.is_struct(arrow_type):
        return from_arrow_schema(arrow_type)
    if pa.types.is_list(arrow_type):
        return types.ArrayType(_from_arrow_type(arrow_type.value_type), arrow_type.value_field.nullable)
    if arrow_type not in _SCALARS:
        raise TypeError(f"no Spark type is listed for Arrow's {arrow_type}")
    return _SCALARS[arrow_type]
