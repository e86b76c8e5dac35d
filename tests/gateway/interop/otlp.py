"""Decodes OTLP requests with the official protobuf definitions, and prints their spans as JSON."""

import json
import sys
from pathlib import Path

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest


def convert_attributes(attributes):
    return {item.key: getattr(item.value, item.value.WhichOneof("value")) for item in attributes}


spans = []
for path in sys.argv[1:]:
    body = Path(path).read_bytes()
    request = ExportTraceServiceRequest.FromString(body)
    request.DiscardUnknownFields()
    assert request.ByteSize() == len(body), "the request has unknown fields"
    for resource_spans in request.resource_spans:
        resource = convert_attributes(resource_spans.resource.attributes)
        for scope_spans in resource_spans.scope_spans:
            spans.extend(
                {
                    "name": span.name,
                    "kind": span.SpanKind.Name(span.kind),
                    "trace_id": span.trace_id.hex(),
                    "id": span.span_id.hex(),
                    "parent_id": span.parent_span_id.hex(),
                    "start": span.start_time_unix_nano,
                    "end": span.end_time_unix_nano,
                    "is_error": span.status.code == span.status.STATUS_CODE_ERROR,
                    **resource,
                    **convert_attributes(span.attributes),
                }
                for span in scope_spans.spans
            )
print(json.dumps(spans))
