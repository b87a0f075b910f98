from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Tensor(_message.Message):
    __slots__ = ("dtype", "shape", "data")
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    dtype: str
    shape: _containers.RepeatedScalarFieldContainer[int]
    data: bytes
    def __init__(self, dtype: _Optional[str] = ..., shape: _Optional[_Iterable[int]] = ..., data: _Optional[bytes] = ...) -> None: ...

class Chunks(_message.Message):
    __slots__ = ("blobs", "rows", "sizes")
    BLOBS_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    SIZES_FIELD_NUMBER: _ClassVar[int]
    blobs: _containers.RepeatedScalarFieldContainer[bytes]
    rows: bytes
    sizes: bytes
    def __init__(self, blobs: _Optional[_Iterable[bytes]] = ..., rows: _Optional[bytes] = ..., sizes: _Optional[bytes] = ...) -> None: ...

class Nest(_message.Message):
    __slots__ = ("kind", "name", "number", "children", "dtype", "shape", "type_name", "jpeg_quality")
    class Kind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        LEAF: _ClassVar[Nest.Kind]
        DICT: _ClassVar[Nest.Kind]
        TUPLE: _ClassVar[Nest.Kind]
        LIST: _ClassVar[Nest.Kind]
        TEXT: _ClassVar[Nest.Kind]
        BYTES: _ClassVar[Nest.Kind]
        RAGGED: _ClassVar[Nest.Kind]
        JPEG: _ClassVar[Nest.Kind]
    LEAF: Nest.Kind
    DICT: Nest.Kind
    TUPLE: Nest.Kind
    LIST: Nest.Kind
    TEXT: Nest.Kind
    BYTES: Nest.Kind
    RAGGED: Nest.Kind
    JPEG: Nest.Kind
    KIND_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    CHILDREN_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    TYPE_NAME_FIELD_NUMBER: _ClassVar[int]
    JPEG_QUALITY_FIELD_NUMBER: _ClassVar[int]
    kind: Nest.Kind
    name: str
    number: int
    children: _containers.RepeatedCompositeFieldContainer[Nest]
    dtype: str
    shape: _containers.RepeatedScalarFieldContainer[int]
    type_name: str
    jpeg_quality: int
    def __init__(self, kind: _Optional[_Union[Nest.Kind, str]] = ..., name: _Optional[str] = ..., number: _Optional[int] = ..., children: _Optional[_Iterable[_Union[Nest, _Mapping]]] = ..., dtype: _Optional[str] = ..., shape: _Optional[_Iterable[int]] = ..., type_name: _Optional[str] = ..., jpeg_quality: _Optional[int] = ...) -> None: ...

class Schema(_message.Message):
    __slots__ = ("item", "obs", "action", "reward", "extras")
    ITEM_FIELD_NUMBER: _ClassVar[int]
    OBS_FIELD_NUMBER: _ClassVar[int]
    ACTION_FIELD_NUMBER: _ClassVar[int]
    REWARD_FIELD_NUMBER: _ClassVar[int]
    EXTRAS_FIELD_NUMBER: _ClassVar[int]
    item: Nest
    obs: Nest
    action: Nest
    reward: Nest
    extras: Nest
    def __init__(self, item: _Optional[_Union[Nest, _Mapping]] = ..., obs: _Optional[_Union[Nest, _Mapping]] = ..., action: _Optional[_Union[Nest, _Mapping]] = ..., reward: _Optional[_Union[Nest, _Mapping]] = ..., extras: _Optional[_Union[Nest, _Mapping]] = ...) -> None: ...

class Column(_message.Message):
    __slots__ = ("plain", "chunks")
    PLAIN_FIELD_NUMBER: _ClassVar[int]
    CHUNKS_FIELD_NUMBER: _ClassVar[int]
    plain: Tensor
    chunks: Chunks
    def __init__(self, plain: _Optional[_Union[Tensor, _Mapping]] = ..., chunks: _Optional[_Union[Chunks, _Mapping]] = ...) -> None: ...

class Runs(_message.Message):
    __slots__ = ("episodes", "starts", "lengths", "endings")
    EPISODES_FIELD_NUMBER: _ClassVar[int]
    STARTS_FIELD_NUMBER: _ClassVar[int]
    LENGTHS_FIELD_NUMBER: _ClassVar[int]
    ENDINGS_FIELD_NUMBER: _ClassVar[int]
    episodes: Tensor
    starts: Tensor
    lengths: Tensor
    endings: Tensor
    def __init__(self, episodes: _Optional[_Union[Tensor, _Mapping]] = ..., starts: _Optional[_Union[Tensor, _Mapping]] = ..., lengths: _Optional[_Union[Tensor, _Mapping]] = ..., endings: _Optional[_Union[Tensor, _Mapping]] = ...) -> None: ...

class Steps(_message.Message):
    __slots__ = ("count", "columns", "runs", "priorities", "unprioritized", "stamps")
    COUNT_FIELD_NUMBER: _ClassVar[int]
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    RUNS_FIELD_NUMBER: _ClassVar[int]
    PRIORITIES_FIELD_NUMBER: _ClassVar[int]
    UNPRIORITIZED_FIELD_NUMBER: _ClassVar[int]
    STAMPS_FIELD_NUMBER: _ClassVar[int]
    count: int
    columns: _containers.RepeatedCompositeFieldContainer[Column]
    runs: Runs
    priorities: Tensor
    unprioritized: Tensor
    stamps: Tensor
    def __init__(self, count: _Optional[int] = ..., columns: _Optional[_Iterable[_Union[Column, _Mapping]]] = ..., runs: _Optional[_Union[Runs, _Mapping]] = ..., priorities: _Optional[_Union[Tensor, _Mapping]] = ..., unprioritized: _Optional[_Union[Tensor, _Mapping]] = ..., stamps: _Optional[_Union[Tensor, _Mapping]] = ...) -> None: ...

class LatePriorities(_message.Message):
    __slots__ = ("stamps", "priorities", "awaited")
    STAMPS_FIELD_NUMBER: _ClassVar[int]
    PRIORITIES_FIELD_NUMBER: _ClassVar[int]
    AWAITED_FIELD_NUMBER: _ClassVar[int]
    stamps: Tensor
    priorities: Tensor
    awaited: Tensor
    def __init__(self, stamps: _Optional[_Union[Tensor, _Mapping]] = ..., priorities: _Optional[_Union[Tensor, _Mapping]] = ..., awaited: _Optional[_Union[Tensor, _Mapping]] = ...) -> None: ...

class Refusal(_message.Message):
    __slots__ = ("code", "reason", "steps")
    class Code(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        INTERNAL: _ClassVar[Refusal.Code]
        INVALID: _ClassVar[Refusal.Code]
        NO_ROOM: _ClassVar[Refusal.Code]
        LEASE_LOST: _ClassVar[Refusal.Code]
        ENDED: _ClassVar[Refusal.Code]
        TIMED_OUT: _ClassVar[Refusal.Code]
    INTERNAL: Refusal.Code
    INVALID: Refusal.Code
    NO_ROOM: Refusal.Code
    LEASE_LOST: Refusal.Code
    ENDED: Refusal.Code
    TIMED_OUT: Refusal.Code
    CODE_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    code: Refusal.Code
    reason: str
    steps: int
    def __init__(self, code: _Optional[_Union[Refusal.Code, str]] = ..., reason: _Optional[str] = ..., steps: _Optional[int] = ...) -> None: ...

class Place(_message.Message):
    __slots__ = ("index", "shards")
    INDEX_FIELD_NUMBER: _ClassVar[int]
    SHARDS_FIELD_NUMBER: _ClassVar[int]
    index: int
    shards: int
    def __init__(self, index: _Optional[int] = ..., shards: _Optional[int] = ...) -> None: ...

class TableSpec(_message.Message):
    __slots__ = ("name", "kind", "capacity", "min_size", "alpha", "epsilon", "samples_per_insert", "tolerance", "compression", "ragged", "jpeg", "jpeg_quality", "stages", "max_started", "lease", "order", "mutable", "id")
    NAME_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    CAPACITY_FIELD_NUMBER: _ClassVar[int]
    MIN_SIZE_FIELD_NUMBER: _ClassVar[int]
    ALPHA_FIELD_NUMBER: _ClassVar[int]
    EPSILON_FIELD_NUMBER: _ClassVar[int]
    SAMPLES_PER_INSERT_FIELD_NUMBER: _ClassVar[int]
    TOLERANCE_FIELD_NUMBER: _ClassVar[int]
    COMPRESSION_FIELD_NUMBER: _ClassVar[int]
    RAGGED_FIELD_NUMBER: _ClassVar[int]
    JPEG_FIELD_NUMBER: _ClassVar[int]
    JPEG_QUALITY_FIELD_NUMBER: _ClassVar[int]
    STAGES_FIELD_NUMBER: _ClassVar[int]
    MAX_STARTED_FIELD_NUMBER: _ClassVar[int]
    LEASE_FIELD_NUMBER: _ClassVar[int]
    ORDER_FIELD_NUMBER: _ClassVar[int]
    MUTABLE_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    name: str
    kind: str
    capacity: int
    min_size: int
    alpha: float
    epsilon: float
    samples_per_insert: float
    tolerance: float
    compression: str
    ragged: _containers.RepeatedScalarFieldContainer[str]
    jpeg: _containers.RepeatedScalarFieldContainer[str]
    jpeg_quality: int
    stages: _containers.RepeatedScalarFieldContainer[str]
    max_started: int
    lease: float
    order: str
    mutable: _containers.RepeatedScalarFieldContainer[str]
    id: int
    def __init__(self, name: _Optional[str] = ..., kind: _Optional[str] = ..., capacity: _Optional[int] = ..., min_size: _Optional[int] = ..., alpha: _Optional[float] = ..., epsilon: _Optional[float] = ..., samples_per_insert: _Optional[float] = ..., tolerance: _Optional[float] = ..., compression: _Optional[str] = ..., ragged: _Optional[_Iterable[str]] = ..., jpeg: _Optional[_Iterable[str]] = ..., jpeg_quality: _Optional[int] = ..., stages: _Optional[_Iterable[str]] = ..., max_started: _Optional[int] = ..., lease: _Optional[float] = ..., order: _Optional[str] = ..., mutable: _Optional[_Iterable[str]] = ..., id: _Optional[int] = ...) -> None: ...

class DescribeRequest(_message.Message):
    __slots__ = ("probe",)
    PROBE_FIELD_NUMBER: _ClassVar[int]
    probe: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, probe: _Optional[_Iterable[int]] = ...) -> None: ...

class DescribeResponse(_message.Message):
    __slots__ = ("cluster", "place", "peers", "one_host", "tables", "alive", "protocol", "digest", "busy", "door")
    CLUSTER_FIELD_NUMBER: _ClassVar[int]
    PLACE_FIELD_NUMBER: _ClassVar[int]
    PEERS_FIELD_NUMBER: _ClassVar[int]
    ONE_HOST_FIELD_NUMBER: _ClassVar[int]
    TABLES_FIELD_NUMBER: _ClassVar[int]
    ALIVE_FIELD_NUMBER: _ClassVar[int]
    PROTOCOL_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    BUSY_FIELD_NUMBER: _ClassVar[int]
    DOOR_FIELD_NUMBER: _ClassVar[int]
    cluster: str
    place: Place
    peers: _containers.RepeatedScalarFieldContainer[str]
    one_host: bool
    tables: _containers.RepeatedCompositeFieldContainer[TableSpec]
    alive: _containers.RepeatedScalarFieldContainer[int]
    protocol: int
    digest: bytes
    busy: bool
    door: Door
    def __init__(self, cluster: _Optional[str] = ..., place: _Optional[_Union[Place, _Mapping]] = ..., peers: _Optional[_Iterable[str]] = ..., one_host: bool = ..., tables: _Optional[_Iterable[_Union[TableSpec, _Mapping]]] = ..., alive: _Optional[_Iterable[int]] = ..., protocol: _Optional[int] = ..., digest: _Optional[bytes] = ..., busy: bool = ..., door: _Optional[_Union[Door, _Mapping]] = ...) -> None: ...

class Door(_message.Message):
    __slots__ = ("name", "in_directory", "ticket")
    NAME_FIELD_NUMBER: _ClassVar[int]
    IN_DIRECTORY_FIELD_NUMBER: _ClassVar[int]
    TICKET_FIELD_NUMBER: _ClassVar[int]
    name: str
    in_directory: bool
    ticket: bytes
    def __init__(self, name: _Optional[str] = ..., in_directory: bool = ..., ticket: _Optional[bytes] = ...) -> None: ...

class DeclareRequest(_message.Message):
    __slots__ = ("table", "proposal", "take_turn")
    TABLE_FIELD_NUMBER: _ClassVar[int]
    PROPOSAL_FIELD_NUMBER: _ClassVar[int]
    TAKE_TURN_FIELD_NUMBER: _ClassVar[int]
    table: str
    proposal: Schema
    take_turn: bool
    def __init__(self, table: _Optional[str] = ..., proposal: _Optional[_Union[Schema, _Mapping]] = ..., take_turn: bool = ...) -> None: ...

class DeclareResponse(_message.Message):
    __slots__ = ("schema", "turn", "max_bytes", "decider")
    SCHEMA_FIELD_NUMBER: _ClassVar[int]
    TURN_FIELD_NUMBER: _ClassVar[int]
    MAX_BYTES_FIELD_NUMBER: _ClassVar[int]
    DECIDER_FIELD_NUMBER: _ClassVar[int]
    schema: Schema
    turn: int
    max_bytes: int
    decider: int
    def __init__(self, schema: _Optional[_Union[Schema, _Mapping]] = ..., turn: _Optional[int] = ..., max_bytes: _Optional[int] = ..., decider: _Optional[int] = ...) -> None: ...

class InsertRequest(_message.Message):
    __slots__ = ("open", "sequence", "steps", "cut", "late", "tally")
    class Open(_message.Message):
        __slots__ = ("table", "schema", "writer", "place", "id")
        TABLE_FIELD_NUMBER: _ClassVar[int]
        SCHEMA_FIELD_NUMBER: _ClassVar[int]
        WRITER_FIELD_NUMBER: _ClassVar[int]
        PLACE_FIELD_NUMBER: _ClassVar[int]
        ID_FIELD_NUMBER: _ClassVar[int]
        table: str
        schema: Schema
        writer: int
        place: Place
        id: int
        def __init__(self, table: _Optional[str] = ..., schema: _Optional[_Union[Schema, _Mapping]] = ..., writer: _Optional[int] = ..., place: _Optional[_Union[Place, _Mapping]] = ..., id: _Optional[int] = ...) -> None: ...
    OPEN_FIELD_NUMBER: _ClassVar[int]
    SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    CUT_FIELD_NUMBER: _ClassVar[int]
    LATE_FIELD_NUMBER: _ClassVar[int]
    TALLY_FIELD_NUMBER: _ClassVar[int]
    open: InsertRequest.Open
    sequence: int
    steps: Steps
    cut: _containers.RepeatedScalarFieldContainer[int]
    late: LatePriorities
    tally: int
    def __init__(self, open: _Optional[_Union[InsertRequest.Open, _Mapping]] = ..., sequence: _Optional[int] = ..., steps: _Optional[_Union[Steps, _Mapping]] = ..., cut: _Optional[_Iterable[int]] = ..., late: _Optional[_Union[LatePriorities, _Mapping]] = ..., tally: _Optional[int] = ...) -> None: ...

class InsertResponse(_message.Message):
    __slots__ = ("sequence", "refusal", "spec")
    SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    REFUSAL_FIELD_NUMBER: _ClassVar[int]
    SPEC_FIELD_NUMBER: _ClassVar[int]
    sequence: int
    refusal: Refusal
    spec: TableSpec
    def __init__(self, sequence: _Optional[int] = ..., refusal: _Optional[_Union[Refusal, _Mapping]] = ..., spec: _Optional[_Union[TableSpec, _Mapping]] = ...) -> None: ...

class View(_message.Message):
    __slots__ = ("transitions", "sequences", "episodes", "offsets", "streams", "goals")
    class Transitions(_message.Message):
        __slots__ = ("n_step", "gamma", "frame_stack")
        N_STEP_FIELD_NUMBER: _ClassVar[int]
        GAMMA_FIELD_NUMBER: _ClassVar[int]
        FRAME_STACK_FIELD_NUMBER: _ClassVar[int]
        n_step: int
        gamma: float
        frame_stack: int
        def __init__(self, n_step: _Optional[int] = ..., gamma: _Optional[float] = ..., frame_stack: _Optional[int] = ...) -> None: ...
    class Sequences(_message.Message):
        __slots__ = ("length", "pad", "past", "period", "frame_stack", "first_extras", "keys")
        LENGTH_FIELD_NUMBER: _ClassVar[int]
        PAD_FIELD_NUMBER: _ClassVar[int]
        PAST_FIELD_NUMBER: _ClassVar[int]
        PERIOD_FIELD_NUMBER: _ClassVar[int]
        FRAME_STACK_FIELD_NUMBER: _ClassVar[int]
        FIRST_EXTRAS_FIELD_NUMBER: _ClassVar[int]
        KEYS_FIELD_NUMBER: _ClassVar[int]
        length: int
        pad: bool
        past: int
        period: int
        frame_stack: int
        first_extras: bool
        keys: bool
        def __init__(self, length: _Optional[int] = ..., pad: bool = ..., past: _Optional[int] = ..., period: _Optional[int] = ..., frame_stack: _Optional[int] = ..., first_extras: bool = ..., keys: bool = ...) -> None: ...
    class Episodes(_message.Message):
        __slots__ = ("packed",)
        PACKED_FIELD_NUMBER: _ClassVar[int]
        packed: bool
        def __init__(self, packed: bool = ...) -> None: ...
    class Offsets(_message.Message):
        __slots__ = ("paths",)
        class Path(_message.Message):
            __slots__ = ("path", "offsets", "single")
            PATH_FIELD_NUMBER: _ClassVar[int]
            OFFSETS_FIELD_NUMBER: _ClassVar[int]
            SINGLE_FIELD_NUMBER: _ClassVar[int]
            path: str
            offsets: _containers.RepeatedScalarFieldContainer[int]
            single: bool
            def __init__(self, path: _Optional[str] = ..., offsets: _Optional[_Iterable[int]] = ..., single: bool = ...) -> None: ...
        PATHS_FIELD_NUMBER: _ClassVar[int]
        paths: _containers.RepeatedCompositeFieldContainer[View.Offsets.Path]
        def __init__(self, paths: _Optional[_Iterable[_Union[View.Offsets.Path, _Mapping]]] = ...) -> None: ...
    class Streams(_message.Message):
        __slots__ = ("length",)
        LENGTH_FIELD_NUMBER: _ClassVar[int]
        length: int
        def __init__(self, length: _Optional[int] = ...) -> None: ...
    class Goals(_message.Message):
        __slots__ = ("gamma", "frame_stack", "strategy", "achieved", "desired")
        GAMMA_FIELD_NUMBER: _ClassVar[int]
        FRAME_STACK_FIELD_NUMBER: _ClassVar[int]
        STRATEGY_FIELD_NUMBER: _ClassVar[int]
        ACHIEVED_FIELD_NUMBER: _ClassVar[int]
        DESIRED_FIELD_NUMBER: _ClassVar[int]
        gamma: float
        frame_stack: int
        strategy: str
        achieved: str
        desired: str
        def __init__(self, gamma: _Optional[float] = ..., frame_stack: _Optional[int] = ..., strategy: _Optional[str] = ..., achieved: _Optional[str] = ..., desired: _Optional[str] = ...) -> None: ...
    TRANSITIONS_FIELD_NUMBER: _ClassVar[int]
    SEQUENCES_FIELD_NUMBER: _ClassVar[int]
    EPISODES_FIELD_NUMBER: _ClassVar[int]
    OFFSETS_FIELD_NUMBER: _ClassVar[int]
    STREAMS_FIELD_NUMBER: _ClassVar[int]
    GOALS_FIELD_NUMBER: _ClassVar[int]
    transitions: View.Transitions
    sequences: View.Sequences
    episodes: View.Episodes
    offsets: View.Offsets
    streams: View.Streams
    goals: View.Goals
    def __init__(self, transitions: _Optional[_Union[View.Transitions, _Mapping]] = ..., sequences: _Optional[_Union[View.Sequences, _Mapping]] = ..., episodes: _Optional[_Union[View.Episodes, _Mapping]] = ..., offsets: _Optional[_Union[View.Offsets, _Mapping]] = ..., streams: _Optional[_Union[View.Streams, _Mapping]] = ..., goals: _Optional[_Union[View.Goals, _Mapping]] = ...) -> None: ...

class Updates(_message.Message):
    __slots__ = ("keys", "priorities", "fields")
    KEYS_FIELD_NUMBER: _ClassVar[int]
    PRIORITIES_FIELD_NUMBER: _ClassVar[int]
    FIELDS_FIELD_NUMBER: _ClassVar[int]
    keys: Tensor
    priorities: Tensor
    fields: _containers.RepeatedCompositeFieldContainer[Output]
    def __init__(self, keys: _Optional[_Union[Tensor, _Mapping]] = ..., priorities: _Optional[_Union[Tensor, _Mapping]] = ..., fields: _Optional[_Iterable[_Union[Output, _Mapping]]] = ...) -> None: ...

class Draw(_message.Message):
    __slots__ = ("view", "count", "distinct", "admitted", "chunks", "fields", "newest")
    VIEW_FIELD_NUMBER: _ClassVar[int]
    COUNT_FIELD_NUMBER: _ClassVar[int]
    DISTINCT_FIELD_NUMBER: _ClassVar[int]
    ADMITTED_FIELD_NUMBER: _ClassVar[int]
    CHUNKS_FIELD_NUMBER: _ClassVar[int]
    FIELDS_FIELD_NUMBER: _ClassVar[int]
    NEWEST_FIELD_NUMBER: _ClassVar[int]
    view: View
    count: int
    distinct: bool
    admitted: bool
    chunks: bool
    fields: _containers.RepeatedScalarFieldContainer[str]
    newest: int
    def __init__(self, view: _Optional[_Union[View, _Mapping]] = ..., count: _Optional[int] = ..., distinct: bool = ..., admitted: bool = ..., chunks: bool = ..., fields: _Optional[_Iterable[str]] = ..., newest: _Optional[int] = ...) -> None: ...

class SampleRequest(_message.Message):
    __slots__ = ("open", "updates", "draw")
    class Open(_message.Message):
        __slots__ = ("table", "place", "id")
        TABLE_FIELD_NUMBER: _ClassVar[int]
        PLACE_FIELD_NUMBER: _ClassVar[int]
        ID_FIELD_NUMBER: _ClassVar[int]
        table: str
        place: Place
        id: int
        def __init__(self, table: _Optional[str] = ..., place: _Optional[_Union[Place, _Mapping]] = ..., id: _Optional[int] = ...) -> None: ...
    OPEN_FIELD_NUMBER: _ClassVar[int]
    UPDATES_FIELD_NUMBER: _ClassVar[int]
    DRAW_FIELD_NUMBER: _ClassVar[int]
    open: SampleRequest.Open
    updates: Updates
    draw: Draw
    def __init__(self, open: _Optional[_Union[SampleRequest.Open, _Mapping]] = ..., updates: _Optional[_Union[Updates, _Mapping]] = ..., draw: _Optional[_Union[Draw, _Mapping]] = ...) -> None: ...

class Status(_message.Message):
    __slots__ = ("mass", "size", "full", "version", "inserted", "sampled", "protocol")
    MASS_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    FULL_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    INSERTED_FIELD_NUMBER: _ClassVar[int]
    SAMPLED_FIELD_NUMBER: _ClassVar[int]
    PROTOCOL_FIELD_NUMBER: _ClassVar[int]
    mass: float
    size: int
    full: bool
    version: int
    inserted: _containers.RepeatedScalarFieldContainer[int]
    sampled: _containers.RepeatedScalarFieldContainer[int]
    protocol: int
    def __init__(self, mass: _Optional[float] = ..., size: _Optional[int] = ..., full: bool = ..., version: _Optional[int] = ..., inserted: _Optional[_Iterable[int]] = ..., sampled: _Optional[_Iterable[int]] = ..., protocol: _Optional[int] = ...) -> None: ...

class Output(_message.Message):
    __slots__ = ("name", "field", "tensor", "attached")
    NAME_FIELD_NUMBER: _ClassVar[int]
    FIELD_FIELD_NUMBER: _ClassVar[int]
    TENSOR_FIELD_NUMBER: _ClassVar[int]
    ATTACHED_FIELD_NUMBER: _ClassVar[int]
    name: str
    field: int
    tensor: Tensor
    attached: bool
    def __init__(self, name: _Optional[str] = ..., field: _Optional[int] = ..., tensor: _Optional[_Union[Tensor, _Mapping]] = ..., attached: bool = ...) -> None: ...

class Drawn(_message.Message):
    __slots__ = ("schema", "outputs", "chunks", "keys", "probabilities", "layout", "data")
    class ChunksEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: Chunks
        def __init__(self, key: _Optional[int] = ..., value: _Optional[_Union[Chunks, _Mapping]] = ...) -> None: ...
    SCHEMA_FIELD_NUMBER: _ClassVar[int]
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    CHUNKS_FIELD_NUMBER: _ClassVar[int]
    KEYS_FIELD_NUMBER: _ClassVar[int]
    PROBABILITIES_FIELD_NUMBER: _ClassVar[int]
    LAYOUT_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    schema: bytes
    outputs: _containers.RepeatedCompositeFieldContainer[Output]
    chunks: _containers.MessageMap[int, Chunks]
    keys: Tensor
    probabilities: Tensor
    layout: bytes
    data: bytes
    def __init__(self, schema: _Optional[bytes] = ..., outputs: _Optional[_Iterable[_Union[Output, _Mapping]]] = ..., chunks: _Optional[_Mapping[int, Chunks]] = ..., keys: _Optional[_Union[Tensor, _Mapping]] = ..., probabilities: _Optional[_Union[Tensor, _Mapping]] = ..., layout: _Optional[bytes] = ..., data: _Optional[bytes] = ...) -> None: ...

class SampleResponse(_message.Message):
    __slots__ = ("status", "drawn", "shortfall", "refusal", "warning", "spec", "attachment_size", "piece")
    STATUS_FIELD_NUMBER: _ClassVar[int]
    DRAWN_FIELD_NUMBER: _ClassVar[int]
    SHORTFALL_FIELD_NUMBER: _ClassVar[int]
    REFUSAL_FIELD_NUMBER: _ClassVar[int]
    WARNING_FIELD_NUMBER: _ClassVar[int]
    SPEC_FIELD_NUMBER: _ClassVar[int]
    ATTACHMENT_SIZE_FIELD_NUMBER: _ClassVar[int]
    PIECE_FIELD_NUMBER: _ClassVar[int]
    status: Status
    drawn: Drawn
    shortfall: str
    refusal: Refusal
    warning: str
    spec: TableSpec
    attachment_size: int
    piece: bytes
    def __init__(self, status: _Optional[_Union[Status, _Mapping]] = ..., drawn: _Optional[_Union[Drawn, _Mapping]] = ..., shortfall: _Optional[str] = ..., refusal: _Optional[_Union[Refusal, _Mapping]] = ..., warning: _Optional[str] = ..., spec: _Optional[_Union[TableSpec, _Mapping]] = ..., attachment_size: _Optional[int] = ..., piece: _Optional[bytes] = ...) -> None: ...

class UpdatePrioritiesRequest(_message.Message):
    __slots__ = ("table", "updates")
    TABLE_FIELD_NUMBER: _ClassVar[int]
    UPDATES_FIELD_NUMBER: _ClassVar[int]
    table: str
    updates: Updates
    def __init__(self, table: _Optional[str] = ..., updates: _Optional[_Union[Updates, _Mapping]] = ...) -> None: ...

class UpdatePrioritiesResponse(_message.Message):
    __slots__ = ("stale",)
    STALE_FIELD_NUMBER: _ClassVar[int]
    stale: int
    def __init__(self, stale: _Optional[int] = ...) -> None: ...

class WaitRequest(_message.Message):
    __slots__ = ("table", "version", "lacks_data", "reason")
    TABLE_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    LACKS_DATA_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    table: str
    version: int
    lacks_data: bool
    reason: str
    def __init__(self, table: _Optional[str] = ..., version: _Optional[int] = ..., lacks_data: bool = ..., reason: _Optional[str] = ...) -> None: ...

class WaitResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class LastRequest(_message.Message):
    __slots__ = ("table",)
    TABLE_FIELD_NUMBER: _ClassVar[int]
    table: str
    def __init__(self, table: _Optional[str] = ...) -> None: ...

class LastResponse(_message.Message):
    __slots__ = ("drawn", "time", "writer", "tally", "version")
    DRAWN_FIELD_NUMBER: _ClassVar[int]
    TIME_FIELD_NUMBER: _ClassVar[int]
    WRITER_FIELD_NUMBER: _ClassVar[int]
    TALLY_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    drawn: Drawn
    time: float
    writer: int
    tally: int
    version: int
    def __init__(self, drawn: _Optional[_Union[Drawn, _Mapping]] = ..., time: _Optional[float] = ..., writer: _Optional[int] = ..., tally: _Optional[int] = ..., version: _Optional[int] = ...) -> None: ...

class ReadRequest(_message.Message):
    __slots__ = ("table", "start", "stop")
    TABLE_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    STOP_FIELD_NUMBER: _ClassVar[int]
    table: str
    start: int
    stop: int
    def __init__(self, table: _Optional[str] = ..., start: _Optional[int] = ..., stop: _Optional[int] = ...) -> None: ...

class ReadResponse(_message.Message):
    __slots__ = ("schema", "steps", "writers", "start", "stop", "inserted", "size")
    SCHEMA_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    WRITERS_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    STOP_FIELD_NUMBER: _ClassVar[int]
    INSERTED_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    schema: Schema
    steps: Steps
    writers: Tensor
    start: int
    stop: int
    inserted: int
    size: int
    def __init__(self, schema: _Optional[_Union[Schema, _Mapping]] = ..., steps: _Optional[_Union[Steps, _Mapping]] = ..., writers: _Optional[_Union[Tensor, _Mapping]] = ..., start: _Optional[int] = ..., stop: _Optional[int] = ..., inserted: _Optional[int] = ..., size: _Optional[int] = ...) -> None: ...

class Groups(_message.Message):
    __slots__ = ("schema", "sizes", "columns", "versions", "priorities", "keys", "deliveries")
    SCHEMA_FIELD_NUMBER: _ClassVar[int]
    SIZES_FIELD_NUMBER: _ClassVar[int]
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    VERSIONS_FIELD_NUMBER: _ClassVar[int]
    PRIORITIES_FIELD_NUMBER: _ClassVar[int]
    KEYS_FIELD_NUMBER: _ClassVar[int]
    DELIVERIES_FIELD_NUMBER: _ClassVar[int]
    schema: bytes
    sizes: Tensor
    columns: _containers.RepeatedCompositeFieldContainer[Column]
    versions: Tensor
    priorities: Tensor
    keys: Tensor
    deliveries: Tensor
    def __init__(self, schema: _Optional[bytes] = ..., sizes: _Optional[_Union[Tensor, _Mapping]] = ..., columns: _Optional[_Iterable[_Union[Column, _Mapping]]] = ..., versions: _Optional[_Union[Tensor, _Mapping]] = ..., priorities: _Optional[_Union[Tensor, _Mapping]] = ..., keys: _Optional[_Union[Tensor, _Mapping]] = ..., deliveries: _Optional[_Union[Tensor, _Mapping]] = ...) -> None: ...

class QueueRequest(_message.Message):
    __slots__ = ("open", "release", "renew", "declare", "insert", "take", "ack", "end")
    class Open(_message.Message):
        __slots__ = ("table", "writer", "place", "id")
        TABLE_FIELD_NUMBER: _ClassVar[int]
        WRITER_FIELD_NUMBER: _ClassVar[int]
        PLACE_FIELD_NUMBER: _ClassVar[int]
        ID_FIELD_NUMBER: _ClassVar[int]
        table: str
        writer: int
        place: Place
        id: int
        def __init__(self, table: _Optional[str] = ..., writer: _Optional[int] = ..., place: _Optional[_Union[Place, _Mapping]] = ..., id: _Optional[int] = ...) -> None: ...
    class Declare(_message.Message):
        __slots__ = ("stage", "proposal")
        STAGE_FIELD_NUMBER: _ClassVar[int]
        PROPOSAL_FIELD_NUMBER: _ClassVar[int]
        stage: str
        proposal: Schema
        def __init__(self, stage: _Optional[str] = ..., proposal: _Optional[_Union[Schema, _Mapping]] = ...) -> None: ...
    class Insert(_message.Message):
        __slots__ = ("groups", "sequence", "stage")
        GROUPS_FIELD_NUMBER: _ClassVar[int]
        SEQUENCE_FIELD_NUMBER: _ClassVar[int]
        STAGE_FIELD_NUMBER: _ClassVar[int]
        groups: Groups
        sequence: int
        stage: str
        def __init__(self, groups: _Optional[_Union[Groups, _Mapping]] = ..., sequence: _Optional[int] = ..., stage: _Optional[str] = ...) -> None: ...
    class Take(_message.Message):
        __slots__ = ("lease", "stage", "groups", "at_least", "min_version", "fields", "timeout")
        LEASE_FIELD_NUMBER: _ClassVar[int]
        STAGE_FIELD_NUMBER: _ClassVar[int]
        GROUPS_FIELD_NUMBER: _ClassVar[int]
        AT_LEAST_FIELD_NUMBER: _ClassVar[int]
        MIN_VERSION_FIELD_NUMBER: _ClassVar[int]
        FIELDS_FIELD_NUMBER: _ClassVar[int]
        TIMEOUT_FIELD_NUMBER: _ClassVar[int]
        lease: int
        stage: str
        groups: int
        at_least: int
        min_version: int
        fields: _containers.RepeatedScalarFieldContainer[str]
        timeout: float
        def __init__(self, lease: _Optional[int] = ..., stage: _Optional[str] = ..., groups: _Optional[int] = ..., at_least: _Optional[int] = ..., min_version: _Optional[int] = ..., fields: _Optional[_Iterable[str]] = ..., timeout: _Optional[float] = ...) -> None: ...
    class Ack(_message.Message):
        __slots__ = ("lease", "keys", "data", "replace", "version", "keep")
        LEASE_FIELD_NUMBER: _ClassVar[int]
        KEYS_FIELD_NUMBER: _ClassVar[int]
        DATA_FIELD_NUMBER: _ClassVar[int]
        REPLACE_FIELD_NUMBER: _ClassVar[int]
        VERSION_FIELD_NUMBER: _ClassVar[int]
        KEEP_FIELD_NUMBER: _ClassVar[int]
        lease: int
        keys: Tensor
        data: Groups
        replace: bool
        version: int
        keep: Tensor
        def __init__(self, lease: _Optional[int] = ..., keys: _Optional[_Union[Tensor, _Mapping]] = ..., data: _Optional[_Union[Groups, _Mapping]] = ..., replace: bool = ..., version: _Optional[int] = ..., keep: _Optional[_Union[Tensor, _Mapping]] = ...) -> None: ...
    class End(_message.Message):
        __slots__ = ()
        def __init__(self) -> None: ...
    OPEN_FIELD_NUMBER: _ClassVar[int]
    RELEASE_FIELD_NUMBER: _ClassVar[int]
    RENEW_FIELD_NUMBER: _ClassVar[int]
    DECLARE_FIELD_NUMBER: _ClassVar[int]
    INSERT_FIELD_NUMBER: _ClassVar[int]
    TAKE_FIELD_NUMBER: _ClassVar[int]
    ACK_FIELD_NUMBER: _ClassVar[int]
    END_FIELD_NUMBER: _ClassVar[int]
    open: QueueRequest.Open
    release: _containers.RepeatedScalarFieldContainer[int]
    renew: _containers.RepeatedScalarFieldContainer[int]
    declare: QueueRequest.Declare
    insert: QueueRequest.Insert
    take: QueueRequest.Take
    ack: QueueRequest.Ack
    end: QueueRequest.End
    def __init__(self, open: _Optional[_Union[QueueRequest.Open, _Mapping]] = ..., release: _Optional[_Iterable[int]] = ..., renew: _Optional[_Iterable[int]] = ..., declare: _Optional[_Union[QueueRequest.Declare, _Mapping]] = ..., insert: _Optional[_Union[QueueRequest.Insert, _Mapping]] = ..., take: _Optional[_Union[QueueRequest.Take, _Mapping]] = ..., ack: _Optional[_Union[QueueRequest.Ack, _Mapping]] = ..., end: _Optional[_Union[QueueRequest.End, _Mapping]] = ...) -> None: ...

class QueueResponse(_message.Message):
    __slots__ = ("refusal", "spec", "groups", "schema", "max_bytes", "room", "counted", "not_open")
    REFUSAL_FIELD_NUMBER: _ClassVar[int]
    SPEC_FIELD_NUMBER: _ClassVar[int]
    GROUPS_FIELD_NUMBER: _ClassVar[int]
    SCHEMA_FIELD_NUMBER: _ClassVar[int]
    MAX_BYTES_FIELD_NUMBER: _ClassVar[int]
    ROOM_FIELD_NUMBER: _ClassVar[int]
    COUNTED_FIELD_NUMBER: _ClassVar[int]
    NOT_OPEN_FIELD_NUMBER: _ClassVar[int]
    refusal: Refusal
    spec: TableSpec
    groups: Groups
    schema: Schema
    max_bytes: int
    room: int
    counted: bool
    not_open: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, refusal: _Optional[_Union[Refusal, _Mapping]] = ..., spec: _Optional[_Union[TableSpec, _Mapping]] = ..., groups: _Optional[_Union[Groups, _Mapping]] = ..., schema: _Optional[_Union[Schema, _Mapping]] = ..., max_bytes: _Optional[int] = ..., room: _Optional[int] = ..., counted: bool = ..., not_open: _Optional[_Iterable[int]] = ...) -> None: ...

class ReadGroupsRequest(_message.Message):
    __slots__ = ("table", "most")
    TABLE_FIELD_NUMBER: _ClassVar[int]
    MOST_FIELD_NUMBER: _ClassVar[int]
    table: str
    most: int
    def __init__(self, table: _Optional[str] = ..., most: _Optional[int] = ...) -> None: ...

class ReadGroupsResponse(_message.Message):
    __slots__ = ("stage", "groups")
    STAGE_FIELD_NUMBER: _ClassVar[int]
    GROUPS_FIELD_NUMBER: _ClassVar[int]
    stage: str
    groups: Groups
    def __init__(self, stage: _Optional[str] = ..., groups: _Optional[_Union[Groups, _Mapping]] = ...) -> None: ...

class WeightsPiece(_message.Message):
    __slots__ = ("header", "data")
    class Tie(_message.Message):
        __slots__ = ("leaf", "source")
        LEAF_FIELD_NUMBER: _ClassVar[int]
        SOURCE_FIELD_NUMBER: _ClassVar[int]
        leaf: int
        source: int
        def __init__(self, leaf: _Optional[int] = ..., source: _Optional[int] = ...) -> None: ...
    class Header(_message.Message):
        __slots__ = ("version", "nest", "ties")
        VERSION_FIELD_NUMBER: _ClassVar[int]
        NEST_FIELD_NUMBER: _ClassVar[int]
        TIES_FIELD_NUMBER: _ClassVar[int]
        version: int
        nest: Nest
        ties: _containers.RepeatedCompositeFieldContainer[WeightsPiece.Tie]
        def __init__(self, version: _Optional[int] = ..., nest: _Optional[_Union[Nest, _Mapping]] = ..., ties: _Optional[_Iterable[_Union[WeightsPiece.Tie, _Mapping]]] = ...) -> None: ...
    HEADER_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    header: WeightsPiece.Header
    data: bytes
    def __init__(self, header: _Optional[_Union[WeightsPiece.Header, _Mapping]] = ..., data: _Optional[bytes] = ...) -> None: ...

class PublishResponse(_message.Message):
    __slots__ = ("warning",)
    WARNING_FIELD_NUMBER: _ClassVar[int]
    warning: str
    def __init__(self, warning: _Optional[str] = ...) -> None: ...

class AwaitWeightsRequest(_message.Message):
    __slots__ = ("newer_than",)
    NEWER_THAN_FIELD_NUMBER: _ClassVar[int]
    newer_than: int
    def __init__(self, newer_than: _Optional[int] = ...) -> None: ...

class AwaitWeightsResponse(_message.Message):
    __slots__ = ("version", "protocol")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    PROTOCOL_FIELD_NUMBER: _ClassVar[int]
    version: int
    protocol: int
    def __init__(self, version: _Optional[int] = ..., protocol: _Optional[int] = ...) -> None: ...

class FetchWeightsRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ChangeRequest(_message.Message):
    __slots__ = ("id", "time", "name", "create", "alter", "clear", "drop", "delete", "publish", "abandon", "remove_checkpoint")
    class Create(_message.Message):
        __slots__ = ("settings", "exist_ok")
        SETTINGS_FIELD_NUMBER: _ClassVar[int]
        EXIST_OK_FIELD_NUMBER: _ClassVar[int]
        settings: str
        exist_ok: bool
        def __init__(self, settings: _Optional[str] = ..., exist_ok: bool = ...) -> None: ...
    class Nothing(_message.Message):
        __slots__ = ()
        def __init__(self) -> None: ...
    ID_FIELD_NUMBER: _ClassVar[int]
    TIME_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    CREATE_FIELD_NUMBER: _ClassVar[int]
    ALTER_FIELD_NUMBER: _ClassVar[int]
    CLEAR_FIELD_NUMBER: _ClassVar[int]
    DROP_FIELD_NUMBER: _ClassVar[int]
    DELETE_FIELD_NUMBER: _ClassVar[int]
    PUBLISH_FIELD_NUMBER: _ClassVar[int]
    ABANDON_FIELD_NUMBER: _ClassVar[int]
    REMOVE_CHECKPOINT_FIELD_NUMBER: _ClassVar[int]
    id: int
    time: int
    name: str
    create: ChangeRequest.Create
    alter: str
    clear: ChangeRequest.Nothing
    drop: ChangeRequest.Nothing
    delete: Tensor
    publish: str
    abandon: str
    remove_checkpoint: ChangeRequest.Nothing
    def __init__(self, id: _Optional[int] = ..., time: _Optional[int] = ..., name: _Optional[str] = ..., create: _Optional[_Union[ChangeRequest.Create, _Mapping]] = ..., alter: _Optional[str] = ..., clear: _Optional[_Union[ChangeRequest.Nothing, _Mapping]] = ..., drop: _Optional[_Union[ChangeRequest.Nothing, _Mapping]] = ..., delete: _Optional[_Union[Tensor, _Mapping]] = ..., publish: _Optional[str] = ..., abandon: _Optional[str] = ..., remove_checkpoint: _Optional[_Union[ChangeRequest.Nothing, _Mapping]] = ...) -> None: ...

class ChangeResponse(_message.Message):
    __slots__ = ("deleted", "warnings")
    DELETED_FIELD_NUMBER: _ClassVar[int]
    WARNINGS_FIELD_NUMBER: _ClassVar[int]
    deleted: int
    warnings: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, deleted: _Optional[int] = ..., warnings: _Optional[_Iterable[str]] = ...) -> None: ...

class Checkpoint(_message.Message):
    __slots__ = ("name", "id", "time", "bytes")
    NAME_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    TIME_FIELD_NUMBER: _ClassVar[int]
    BYTES_FIELD_NUMBER: _ClassVar[int]
    name: str
    id: str
    time: float
    bytes: int
    def __init__(self, name: _Optional[str] = ..., id: _Optional[str] = ..., time: _Optional[float] = ..., bytes: _Optional[int] = ...) -> None: ...

class ListCheckpointsRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ListCheckpointsResponse(_message.Message):
    __slots__ = ("parts",)
    PARTS_FIELD_NUMBER: _ClassVar[int]
    parts: _containers.RepeatedCompositeFieldContainer[Checkpoint]
    def __init__(self, parts: _Optional[_Iterable[_Union[Checkpoint, _Mapping]]] = ...) -> None: ...

class InfoRequest(_message.Message):
    __slots__ = ("table",)
    TABLE_FIELD_NUMBER: _ClassVar[int]
    table: str
    def __init__(self, table: _Optional[str] = ...) -> None: ...

class InfoResponse(_message.Message):
    __slots__ = ("size", "capacity", "bytes", "episodes", "inserted", "sampled", "evicted", "stale_updates", "dropped", "waiting", "lead", "protocol", "stages", "finished", "redelivered", "ended", "deleted", "spec")
    SIZE_FIELD_NUMBER: _ClassVar[int]
    CAPACITY_FIELD_NUMBER: _ClassVar[int]
    BYTES_FIELD_NUMBER: _ClassVar[int]
    EPISODES_FIELD_NUMBER: _ClassVar[int]
    INSERTED_FIELD_NUMBER: _ClassVar[int]
    SAMPLED_FIELD_NUMBER: _ClassVar[int]
    EVICTED_FIELD_NUMBER: _ClassVar[int]
    STALE_UPDATES_FIELD_NUMBER: _ClassVar[int]
    DROPPED_FIELD_NUMBER: _ClassVar[int]
    WAITING_FIELD_NUMBER: _ClassVar[int]
    LEAD_FIELD_NUMBER: _ClassVar[int]
    PROTOCOL_FIELD_NUMBER: _ClassVar[int]
    STAGES_FIELD_NUMBER: _ClassVar[int]
    FINISHED_FIELD_NUMBER: _ClassVar[int]
    REDELIVERED_FIELD_NUMBER: _ClassVar[int]
    ENDED_FIELD_NUMBER: _ClassVar[int]
    DELETED_FIELD_NUMBER: _ClassVar[int]
    SPEC_FIELD_NUMBER: _ClassVar[int]
    size: int
    capacity: int
    bytes: int
    episodes: int
    inserted: int
    sampled: int
    evicted: int
    stale_updates: int
    dropped: int
    waiting: _containers.RepeatedScalarFieldContainer[str]
    lead: float
    protocol: int
    stages: _containers.RepeatedCompositeFieldContainer[Stage]
    finished: int
    redelivered: int
    ended: bool
    deleted: int
    spec: TableSpec
    def __init__(self, size: _Optional[int] = ..., capacity: _Optional[int] = ..., bytes: _Optional[int] = ..., episodes: _Optional[int] = ..., inserted: _Optional[int] = ..., sampled: _Optional[int] = ..., evicted: _Optional[int] = ..., stale_updates: _Optional[int] = ..., dropped: _Optional[int] = ..., waiting: _Optional[_Iterable[str]] = ..., lead: _Optional[float] = ..., protocol: _Optional[int] = ..., stages: _Optional[_Iterable[_Union[Stage, _Mapping]]] = ..., finished: _Optional[int] = ..., redelivered: _Optional[int] = ..., ended: bool = ..., deleted: _Optional[int] = ..., spec: _Optional[_Union[TableSpec, _Mapping]] = ...) -> None: ...

class Stage(_message.Message):
    __slots__ = ("name", "ready", "leased", "oldest", "oldest_lease", "takes", "reason")
    NAME_FIELD_NUMBER: _ClassVar[int]
    READY_FIELD_NUMBER: _ClassVar[int]
    LEASED_FIELD_NUMBER: _ClassVar[int]
    OLDEST_FIELD_NUMBER: _ClassVar[int]
    OLDEST_LEASE_FIELD_NUMBER: _ClassVar[int]
    TAKES_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    name: str
    ready: int
    leased: int
    oldest: float
    oldest_lease: float
    takes: int
    reason: str
    def __init__(self, name: _Optional[str] = ..., ready: _Optional[int] = ..., leased: _Optional[int] = ..., oldest: _Optional[float] = ..., oldest_lease: _Optional[float] = ..., takes: _Optional[int] = ..., reason: _Optional[str] = ...) -> None: ...

class Histogram(_message.Message):
    __slots__ = ("bounds", "counts", "sum")
    BOUNDS_FIELD_NUMBER: _ClassVar[int]
    COUNTS_FIELD_NUMBER: _ClassVar[int]
    SUM_FIELD_NUMBER: _ClassVar[int]
    bounds: _containers.RepeatedScalarFieldContainer[float]
    counts: _containers.RepeatedScalarFieldContainer[float]
    sum: float
    def __init__(self, bounds: _Optional[_Iterable[float]] = ..., counts: _Optional[_Iterable[float]] = ..., sum: _Optional[float] = ...) -> None: ...

class Waiters(_message.Message):
    __slots__ = ("count", "seconds")
    COUNT_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    count: int
    seconds: float
    def __init__(self, count: _Optional[int] = ..., seconds: _Optional[float] = ...) -> None: ...

class TableStats(_message.Message):
    __slots__ = ("name", "info", "max_bytes", "raw_bytes", "updates", "actors", "learners", "latencies", "ages", "priorities")
    class LatenciesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Histogram
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Histogram, _Mapping]] = ...) -> None: ...
    NAME_FIELD_NUMBER: _ClassVar[int]
    INFO_FIELD_NUMBER: _ClassVar[int]
    MAX_BYTES_FIELD_NUMBER: _ClassVar[int]
    RAW_BYTES_FIELD_NUMBER: _ClassVar[int]
    UPDATES_FIELD_NUMBER: _ClassVar[int]
    ACTORS_FIELD_NUMBER: _ClassVar[int]
    LEARNERS_FIELD_NUMBER: _ClassVar[int]
    LATENCIES_FIELD_NUMBER: _ClassVar[int]
    AGES_FIELD_NUMBER: _ClassVar[int]
    PRIORITIES_FIELD_NUMBER: _ClassVar[int]
    name: str
    info: InfoResponse
    max_bytes: int
    raw_bytes: int
    updates: int
    actors: Waiters
    learners: Waiters
    latencies: _containers.MessageMap[str, Histogram]
    ages: Histogram
    priorities: Histogram
    def __init__(self, name: _Optional[str] = ..., info: _Optional[_Union[InfoResponse, _Mapping]] = ..., max_bytes: _Optional[int] = ..., raw_bytes: _Optional[int] = ..., updates: _Optional[int] = ..., actors: _Optional[_Union[Waiters, _Mapping]] = ..., learners: _Optional[_Union[Waiters, _Mapping]] = ..., latencies: _Optional[_Mapping[str, Histogram]] = ..., ages: _Optional[_Union[Histogram, _Mapping]] = ..., priorities: _Optional[_Union[Histogram, _Mapping]] = ...) -> None: ...

class StatsRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class StatsResponse(_message.Message):
    __slots__ = ("started", "uptime", "cpu_seconds", "tables", "digest")
    STARTED_FIELD_NUMBER: _ClassVar[int]
    UPTIME_FIELD_NUMBER: _ClassVar[int]
    CPU_SECONDS_FIELD_NUMBER: _ClassVar[int]
    TABLES_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    started: float
    uptime: float
    cpu_seconds: float
    tables: _containers.RepeatedCompositeFieldContainer[TableStats]
    digest: bytes
    def __init__(self, started: _Optional[float] = ..., uptime: _Optional[float] = ..., cpu_seconds: _Optional[float] = ..., tables: _Optional[_Iterable[_Union[TableStats, _Mapping]]] = ..., digest: _Optional[bytes] = ...) -> None: ...

class News(_message.Message):
    __slots__ = ("cluster", "tables", "sender", "password", "quoted", "digest", "catalogue", "timeline", "busy", "trouble")
    class Ratio(_message.Message):
        __slots__ = ("samples_per_insert", "min_size", "inserted", "sampled")
        SAMPLES_PER_INSERT_FIELD_NUMBER: _ClassVar[int]
        MIN_SIZE_FIELD_NUMBER: _ClassVar[int]
        INSERTED_FIELD_NUMBER: _ClassVar[int]
        SAMPLED_FIELD_NUMBER: _ClassVar[int]
        samples_per_insert: float
        min_size: int
        inserted: _containers.RepeatedScalarFieldContainer[int]
        sampled: _containers.RepeatedScalarFieldContainer[int]
        def __init__(self, samples_per_insert: _Optional[float] = ..., min_size: _Optional[int] = ..., inserted: _Optional[_Iterable[int]] = ..., sampled: _Optional[_Iterable[int]] = ...) -> None: ...
    class Table(_message.Message):
        __slots__ = ("highest_priority", "inserted", "sampled", "ratio", "epoch")
        HIGHEST_PRIORITY_FIELD_NUMBER: _ClassVar[int]
        INSERTED_FIELD_NUMBER: _ClassVar[int]
        SAMPLED_FIELD_NUMBER: _ClassVar[int]
        RATIO_FIELD_NUMBER: _ClassVar[int]
        EPOCH_FIELD_NUMBER: _ClassVar[int]
        highest_priority: float
        inserted: _containers.RepeatedScalarFieldContainer[int]
        sampled: _containers.RepeatedScalarFieldContainer[int]
        ratio: News.Ratio
        epoch: int
        def __init__(self, highest_priority: _Optional[float] = ..., inserted: _Optional[_Iterable[int]] = ..., sampled: _Optional[_Iterable[int]] = ..., ratio: _Optional[_Union[News.Ratio, _Mapping]] = ..., epoch: _Optional[int] = ...) -> None: ...
    class TablesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: News.Table
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[News.Table, _Mapping]] = ...) -> None: ...
    CLUSTER_FIELD_NUMBER: _ClassVar[int]
    TABLES_FIELD_NUMBER: _ClassVar[int]
    SENDER_FIELD_NUMBER: _ClassVar[int]
    PASSWORD_FIELD_NUMBER: _ClassVar[int]
    QUOTED_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    CATALOGUE_FIELD_NUMBER: _ClassVar[int]
    TIMELINE_FIELD_NUMBER: _ClassVar[int]
    BUSY_FIELD_NUMBER: _ClassVar[int]
    TROUBLE_FIELD_NUMBER: _ClassVar[int]
    cluster: str
    tables: _containers.MessageMap[str, News.Table]
    sender: int
    password: bytes
    quoted: bytes
    digest: bytes
    catalogue: str
    timeline: str
    busy: bool
    trouble: str
    def __init__(self, cluster: _Optional[str] = ..., tables: _Optional[_Mapping[str, News.Table]] = ..., sender: _Optional[int] = ..., password: _Optional[bytes] = ..., quoted: _Optional[bytes] = ..., digest: _Optional[bytes] = ..., catalogue: _Optional[str] = ..., timeline: _Optional[str] = ..., busy: bool = ..., trouble: _Optional[str] = ...) -> None: ...
