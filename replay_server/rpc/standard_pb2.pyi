from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class HealthCheckRequest(_message.Message):
    __slots__ = ("service",)
    SERVICE_FIELD_NUMBER: _ClassVar[int]
    service: str
    def __init__(self, service: _Optional[str] = ...) -> None: ...

class HealthCheckResponse(_message.Message):
    __slots__ = ("status",)
    class ServingStatus(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        UNKNOWN: _ClassVar[HealthCheckResponse.ServingStatus]
        SERVING: _ClassVar[HealthCheckResponse.ServingStatus]
        NOT_SERVING: _ClassVar[HealthCheckResponse.ServingStatus]
        SERVICE_UNKNOWN: _ClassVar[HealthCheckResponse.ServingStatus]
    UNKNOWN: HealthCheckResponse.ServingStatus
    SERVING: HealthCheckResponse.ServingStatus
    NOT_SERVING: HealthCheckResponse.ServingStatus
    SERVICE_UNKNOWN: HealthCheckResponse.ServingStatus
    STATUS_FIELD_NUMBER: _ClassVar[int]
    status: HealthCheckResponse.ServingStatus
    def __init__(self, status: _Optional[_Union[HealthCheckResponse.ServingStatus, str]] = ...) -> None: ...

class HealthListRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class HealthListResponse(_message.Message):
    __slots__ = ("statuses",)
    class StatusesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: HealthCheckResponse
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[HealthCheckResponse, _Mapping]] = ...) -> None: ...
    STATUSES_FIELD_NUMBER: _ClassVar[int]
    statuses: _containers.MessageMap[str, HealthCheckResponse]
    def __init__(self, statuses: _Optional[_Mapping[str, HealthCheckResponse]] = ...) -> None: ...

class ReflectionRequest(_message.Message):
    __slots__ = ("file_by_filename", "file_containing_symbol", "all_extension_numbers_of_type", "list_services")
    FILE_BY_FILENAME_FIELD_NUMBER: _ClassVar[int]
    FILE_CONTAINING_SYMBOL_FIELD_NUMBER: _ClassVar[int]
    ALL_EXTENSION_NUMBERS_OF_TYPE_FIELD_NUMBER: _ClassVar[int]
    LIST_SERVICES_FIELD_NUMBER: _ClassVar[int]
    file_by_filename: str
    file_containing_symbol: str
    all_extension_numbers_of_type: str
    list_services: str
    def __init__(self, file_by_filename: _Optional[str] = ..., file_containing_symbol: _Optional[str] = ..., all_extension_numbers_of_type: _Optional[str] = ..., list_services: _Optional[str] = ...) -> None: ...

class ReflectionResponse(_message.Message):
    __slots__ = ("original_request", "files", "extensions", "services", "error")
    class Files(_message.Message):
        __slots__ = ("file_descriptor_proto",)
        FILE_DESCRIPTOR_PROTO_FIELD_NUMBER: _ClassVar[int]
        file_descriptor_proto: _containers.RepeatedScalarFieldContainer[bytes]
        def __init__(self, file_descriptor_proto: _Optional[_Iterable[bytes]] = ...) -> None: ...
    class Extensions(_message.Message):
        __slots__ = ("base_type_name",)
        BASE_TYPE_NAME_FIELD_NUMBER: _ClassVar[int]
        base_type_name: str
        def __init__(self, base_type_name: _Optional[str] = ...) -> None: ...
    class Service(_message.Message):
        __slots__ = ("name",)
        NAME_FIELD_NUMBER: _ClassVar[int]
        name: str
        def __init__(self, name: _Optional[str] = ...) -> None: ...
    class Services(_message.Message):
        __slots__ = ("service",)
        SERVICE_FIELD_NUMBER: _ClassVar[int]
        service: _containers.RepeatedCompositeFieldContainer[ReflectionResponse.Service]
        def __init__(self, service: _Optional[_Iterable[_Union[ReflectionResponse.Service, _Mapping]]] = ...) -> None: ...
    class Error(_message.Message):
        __slots__ = ("error_code", "error_message")
        ERROR_CODE_FIELD_NUMBER: _ClassVar[int]
        ERROR_MESSAGE_FIELD_NUMBER: _ClassVar[int]
        error_code: int
        error_message: str
        def __init__(self, error_code: _Optional[int] = ..., error_message: _Optional[str] = ...) -> None: ...
    ORIGINAL_REQUEST_FIELD_NUMBER: _ClassVar[int]
    FILES_FIELD_NUMBER: _ClassVar[int]
    EXTENSIONS_FIELD_NUMBER: _ClassVar[int]
    SERVICES_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    original_request: ReflectionRequest
    files: ReflectionResponse.Files
    extensions: ReflectionResponse.Extensions
    services: ReflectionResponse.Services
    error: ReflectionResponse.Error
    def __init__(self, original_request: _Optional[_Union[ReflectionRequest, _Mapping]] = ..., files: _Optional[_Union[ReflectionResponse.Files, _Mapping]] = ..., extensions: _Optional[_Union[ReflectionResponse.Extensions, _Mapping]] = ..., services: _Optional[_Union[ReflectionResponse.Services, _Mapping]] = ..., error: _Optional[_Union[ReflectionResponse.Error, _Mapping]] = ...) -> None: ...
