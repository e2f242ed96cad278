/* The little of XLA's FFI that the handler uses. That ABI grows only at the ends of its structs, so
 * it is declared here, which spares every build a download of jaxlib. A test compares the layout
 * with jaxlib's own header. */
#ifndef FEWBITS_COMMON_XLA_ABI_H
#define FEWBITS_COMMON_XLA_ABI_H

#include <stddef.h>
#include <stdint.h>

enum {
  XLA_NEWEST_MINOR_VERSION = 3, /* that this was checked against; the major version is 0 */
  XLA_METADATA_EXTENSION = 1,
  XLA_GRAPH_SAFE = 1, /* the trait of handlers that a CUDA graph can capture */
  XLA_EXECUTE_STAGE = 3,
  XLA_ARRAY_ATTRIBUTE = 1,
  XLA_INVALID_ARGUMENT = 3,
  XLA_RESOURCE_EXHAUSTED = 8,
  XLA_INTERNAL = 13
};

/* Opens most structs. */
typedef struct xla_head {
  size_t size;
  struct xla_extension* extension;
} xla_head;

typedef struct xla_version {
  xla_head head;
  int major;
  int minor;
} xla_version;

typedef struct xla_metadata {
  size_t size;
  xla_version version;
  uint32_t traits;
} xla_metadata;

typedef struct xla_extension {
  size_t size;
  int type;
  struct xla_extension* next;
  xla_metadata* metadata; /* XLA_METADATA_EXTENSION only */
} xla_extension;

typedef struct xla_buffer {
  xla_head head;
  int dtype;
  void* data;
} xla_buffer;

typedef struct xla_buffers {
  xla_head head;
  int64_t count;
  int* types;
  xla_buffer** buffers;
} xla_buffers;

typedef struct xla_array {
  int dtype;
  size_t count;
  void* data;
} xla_array;

typedef struct xla_attributes {
  xla_head head;
  int64_t count;
  int* types;
  void* names;
  xla_array** values;
} xla_attributes;

typedef struct xla_error_request {
  xla_head head;
  const char* message;
  int code;
} xla_error_request;

typedef struct xla_stream_request {
  xla_head head;
  void* context;
  void* stream;
} xla_stream_request;

typedef struct xla_ordinal_request {
  xla_head head;
  void* context;
  int32_t ordinal;
} xla_ordinal_request;

/* Each function returns an error, or null. */
typedef struct xla_api {
  xla_head head;
  xla_version version;
  void* internal;
  void* (*create_error)(xla_error_request*);
  void* unused_1[3];
  void* (*get_stream)(xla_stream_request*);
  void* unused_2[12];
  void* (*get_ordinal)(xla_ordinal_request*);
} xla_api;

typedef struct xla_frame {
  xla_head head;
  const xla_api* api;
  void* context;
  int stage;
  xla_buffers arguments;
  xla_buffers results;
  xla_attributes attributes;
} xla_frame;

#endif
