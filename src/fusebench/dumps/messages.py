"""The protobuf messages of GE's graph files and dump headers, declared here so that nothing is generated.

Text is declared as bytes, since GE does not keep it to UTF-8. A map is declared as the repeated message of
key and value that it is in a file, so that its entries keep their order.
"""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

from google.protobuf import descriptor_pool, message_factory
from google.protobuf.descriptor_pb2 import FieldDescriptorProto as Field
from google.protobuf.descriptor_pb2 import FileDescriptorProto

from fusebench.dumps.dtypes import DTYPES

Message = Any
"""An instance of a class that is made at run time."""

BYTES, INT, UINT = Field.TYPE_BYTES, Field.TYPE_INT64, Field.TYPE_UINT64
FLOAT, BOOL = Field.TYPE_FLOAT, Field.TYPE_BOOL
_LISTS = ("NONE", "STRING", "INT", "FLOAT", "BOOL", "BYTES", "TENSOR_DESC", "TENSOR", "GRAPH", "NAMED_ATTRS")


def _fields(kind: Any, numbers: Mapping[str, int], **options: Any) -> list[Field]:
    typed: dict[str, Any] = {"type_name": f".{kind}"} if isinstance(kind, str) else {"type": kind}
    return [Field(name=name, number=number, **typed, **options) for name, number in numbers.items()]


def single(kind: Any, /, **numbers: int) -> list[Field]:
    """Declares fields by name and number. `kind` is a scalar type, or the name of a message or an enum."""
    return _fields(kind, numbers, label=Field.LABEL_OPTIONAL)


def kept(kind: Any, /, **numbers: int) -> list[Field]:
    """Declares fields that are present even when they are zero or empty."""
    return _fields(kind, numbers, label=Field.LABEL_OPTIONAL, proto3_optional=True)


def many(kind: Any, /, **numbers: int) -> list[Field]:
    return _fields(kind, numbers, label=Field.LABEL_REPEATED)


_GRAPH = {
    "Model": single(BYTES, name=1, custom_version=3)
    + single(INT, version=2)
    + many("Graph", graph=7)
    + many("Attr", attr=11)
    + single("Groups", attr_groups=12),
    "Graph": single(BYTES, name=1)
    + many(BYTES, input=4, output=5)
    + many("Op", op=6)
    + many("Attr", attr=11)
    + single("Groups", attr_groups=12),
    "Op": single(BYTES, name=1, type=2)
    + many(BYTES, input=5, input_name=23, src_name=24, dst_name=26, subgraph_name=35)
    + many("Attr", attr=10)
    + single("Groups", attr_groups=11)
    + single(BOOL, has_out_attr=20)
    + single(INT, id=21, stream_id=22)
    + many(INT, src_index=25, dst_index=27, input_i=28, output_i=29, workspace=30, workspace_bytes=31)
    + many(BOOL, is_input_const=32)
    + many("Descriptor", input_desc=33, output_desc=34),
    "Descriptor": single(BYTES, name=1, layout=4, device_type=14, cmps_tab=20)
    + single("DataType", dtype=2)
    + single("Shape", shape=3)
    + many("Attr", attr=5)
    + single("Groups", attr_groups=6)
    + single(BOOL, has_out_attr=9, reuse_input=12, output_tensor=13, input_tensor=15)
    + single(INT, size=10, weight_size=11, real_dim_cnt=16, reuse_input_index=17, data_offset=18)
    + single(INT, cmps_size=19, cmps_tab_offset=21),
    "Shape": many(INT, dim=1),
    "Tensor": single("Descriptor", desc=1) + single(BYTES, data=2),
    "Attr": kept(BYTES, key=1) + single("Value", value=2),
    "Value": single("List", list=1)
    + kept(BYTES, s=2, bt=7, expression=17)
    + kept(INT, i=3, dt=15)
    + kept(FLOAT, f=4)
    + kept(BOOL, b=5)
    + single("Named", func=10)
    + single("Descriptor", td=11)
    + single("Tensor", t=12)
    + single("Graph", g=13)
    + single("IntLists", list_list_int=14)
    + single("FloatLists", list_list_float=16),
    "List": many(BYTES, s=2, bt=7)
    + many(INT, i=3, dt=12)
    + many(FLOAT, f=4)
    + many(BOOL, b=5)
    + many("Descriptor", td=8)
    + many("Tensor", t=9)
    + many("Graph", g=10)
    + many("Named", na=11)
    + single("ListType", val_type=20),
    "Named": single(BYTES, name=1) + many("Attr", attr=2),
    "IntLists": many("Ints", list_list_i=1),
    "Ints": many(INT, list_i=1),
    "FloatLists": many("Floats", list_list_f=1),
    "Floats": many(FLOAT, list_f=1),
    "Groups": single("OtherGroup", other_group_def=1) + many("Group", attr_group_def=2),
    "OtherGroup": many("OtherAttr", attr=1),
    "OtherAttr": kept(BYTES, key=1) + single("OtherValue", value=2),
    "OtherValue": kept(BYTES, s=1, bt=5) + kept(INT, i=2) + kept(FLOAT, f=3) + kept(BOOL, b=4),
    "Group": single("Symbols", tensor_attr_group=3) + single("ShapeEnv", shape_env_attr_group=4),
    "Symbols": many(BYTES, origin_symbol_shape=1, symbolic_value=2),
    "ShapeEnv": many("SymbolValue", symbol_to_value=1)
    + many("ValueSymbols", value_to_symbol=2)
    + many("SymbolSource", symbol_to_source=3)
    + many("SymbolReplacement", replacements=4)
    + many("Check", symbol_check_infos=5, symbol_assert_infos=6)
    + single("Setting", shape_setting=7)
    + single(UINT, unique_sym_id=8),
    "SymbolValue": kept(BYTES, key=1) + kept(INT, value=2),
    "ValueSymbols": kept(INT, key=1) + single("SymbolNames", value=2),
    "SymbolNames": many(BYTES, symbols=1),
    "SymbolSource": kept(BYTES, key=1) + single("Source", value=2),
    "Source": single(INT, input_data_idx=1, dim_idx=2),
    "SymbolReplacement": kept(BYTES, key=1) + single("Replacement", value=2),
    "Replacement": single(BYTES, replace_expr=1) + single(INT, rank=2),
    "Check": single(BYTES, expr=1, file=2, dfx=4) + single(INT, line=3),
    "Setting": single(BOOL, specialize_zero_one=1) + single(INT, dynamic_mode=2),
}
_DUMP = {
    "Dump": single(UINT, dump_time=2)
    + many("Output", output=3)
    + many("Input", input=4)
    + many("Memory", buffer=5, space=8)
    + single(BYTES, op_name=6),
    "Input": single(UINT, data_type=1, format=2, size=5, sub_format=7)
    + single("Shape", shape=3, original_shape=6)
    + single(BYTES, data=4),
    "Output": single(UINT, data_type=1, format=2, size=6, sub_format=8)
    + single("Shape", shape=3, original_shape=7)
    + single("Origin", original_op=4)
    + single(BYTES, data=5),
    "Origin": single(BYTES, name=1) + single(UINT, output_index=2, format=4),
    "Memory": single(BYTES, data=2) + single(UINT, size=3),
}


@cache
def message_class(name: str, newer_dtypes: Sequence[str] = ()) -> Any:
    """Returns the class of `Model` or `Dump`.

    Protobuf reads an enum's name only if it is declared, hence `newer_dtypes`.
    """
    enums = {
        "DataType": {dtype.file_number: dtype.name for dtype in DTYPES} | dict(enumerate(newer_dtypes, 1000)),
        "ListType": {number: f"VT_LIST_{kind}" for number, kind in enumerate((*_LISTS, "DATA_TYPE"))},
    }
    file = FileDescriptorProto(name="ge.proto", syntax="proto3")
    for enum, values in enums.items():
        file.enum_type.add(name=enum, value=[{"name": text, "number": at} for at, text in values.items()])
    for title, fields in (_GRAPH | _DUMP).items():
        message = file.message_type.add(name=title, field=fields)
        for field in message.field:
            if field.type_name:
                field.type = Field.TYPE_ENUM if field.type_name[1:] in enums else Field.TYPE_MESSAGE
            if field.proto3_optional:
                field.oneof_index = len(message.oneof_decl)
                message.oneof_decl.add(name=f"_{field.name}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName(name))
