/* Entry points that encode, decode and read weights. */
#include "common/backend.h"
#include "common/checks.h"
#include "common/encode.h"
#include "common/hadamard.h"

static fb_status check_options(const fb_weight* weight, const fb_quantize_options* options) {
  FB_REQUIRE(options && options->size == sizeof *options,
             "the quantize options are missing or of another version");
#ifndef FB_CPU_LIBRARY
  if (options->code_bits)
    return fb_fail(FB_UNSUPPORTED, "only the CPU library writes GGUF's types");
#endif
  if (fb_encoder_of(weight) == FB_NO_ENCODER && !options->code_bits)
    return fb_fail(FB_UNSUPPORTED, "this format can be read but not written");
  const bool can_search = fb_is_4bit(weight) || options->code_bits;
  FB_REQUIRE(options->method == FB_ABSMAX || (options->method == FB_SEARCH && can_search),
             "this format has no method %d", (int)options->method);
  return FB_OK;
}

static bool has_shared_encoder(const fb_weight* weight) { return fb_encoder_of(weight) > FB_INT8; }

static int64_t workspace_bytes(const fb_weight* weight, const fb_quantize_options* options) {
  return has_shared_encoder(weight) || options->code_bits
             ? 0
             : fb_backend_quantize_workspace(weight, options);
}

static fb_status encode_in_steps(const fb_context* context, const fb_weight* weight,
                                 const fb_quantize_options* options, const void* values,
                                 fb_dtype dtype) {
  fb_block_encoding job = {.weight = *weight,
                           .encoder = fb_encoder_of(weight),
                           .values = values,
                           .dtype = dtype,
                           .trials = options->method == FB_SEARCH ? FB_BLOCK_TRIALS : 1,
                           .importance = (const float*)options->importance,
                           .not_finite = (int32_t*)options->not_finite};
  const int64_t nested_rows = job.encoder == FB_NVFP4 && weight->cols ? weight->rows : 0;
  const int64_t tasks[] = {
      [FB_CLEAR_FLAG] = job.not_finite != NULL,
      [FB_MEASURE_ROWS] = nested_rows,
      [FB_SCALE_MATRICES] = nested_rows ? nested_rows / weight->matrix_rows : 0,
      [FB_ENCODE_BLOCKS] = weight->cols ? fb_block_count(weight) : 0};
  for (job.step = FB_CLEAR_FLAG; job.step <= FB_ENCODE_BLOCKS; job.step++)
    if ((job.tasks = tasks[job.step])) FB_TRY(fb_backend_encode(context, &job));
  return FB_OK;
}

fb_status fb_quantize_workspace(const fb_weight* weight, const fb_quantize_options* options,
                                int64_t* bytes) {
  FB_TRY(fb_check_layout(weight));
  FB_TRY(check_options(weight, options));
  *bytes = workspace_bytes(weight, options);
  return FB_OK;
}

fb_status fb_quantize(const fb_weight* weight, const fb_quantize_options* options, uintptr_t values,
                      fb_dtype dtype, uintptr_t workspace, int32_t target, uintptr_t stream) {
  FB_TRY(fb_check_weight(weight));
  FB_TRY(check_options(weight, options));
  FB_TRY(fb_check_dtype(dtype));
  FB_REQUIRE(values || !fb_element_count(weight), "quantize: no values");
  FB_REQUIRE(workspace || !workspace_bytes(weight, options), "quantize: no workspace");
#ifdef FB_CPU_LIBRARY
  if (options->code_bits)
    FB_RETURN_ON_TARGET(target, stream,
                        fb_encode_gguf(context, weight, options, (const void*)values, dtype));
#endif
  if (has_shared_encoder(weight))
    FB_RETURN_ON_TARGET(target, stream,
                        encode_in_steps(context, weight, options, (const void*)values, dtype));
  FB_RETURN_ON_TARGET(
      target, stream,
      fb_backend_quantize(context, weight, options, (const void*)values, dtype, (void*)workspace));
}

fb_status fb_search_trellis(const fb_format* format, uintptr_t tiles, int64_t count,
                            uintptr_t codes, uintptr_t workspace, int64_t workspace_bytes,
                            int32_t target, uintptr_t stream) {
  FB_REQUIRE(format && tiles && codes && count > 0, "search: no format, tiles or codes");
  FB_TRY(fb_check_tiles(format));
  FB_RETURN_ON_TARGET(
      target, stream,
      fb_backend_search_trellis(context, format, (float*)tiles, count, (uint32_t*)codes,
                                (void*)workspace, workspace ? workspace_bytes : 0));
}

fb_status fb_widen(const fb_weight* weight, uintptr_t codes, uintptr_t scales, int32_t target) {
  FB_TRY(fb_check_weight(weight));
  FB_REQUIRE(fb_is_narrow(weight), "widen: the codes are not narrow");
  if (!fb_element_count(weight)) return FB_OK;
  FB_REQUIRE(codes && (scales || !fb_is_grid(weight)), "widen: no output");
#ifdef FB_CPU_LIBRARY
  FB_RETURN_ON_TARGET(target, 0,
                      fb_widen_weight(context, weight, (uint8_t*)codes, (int8_t*)scales));
#else
  (void)target;
  return fb_fail(FB_UNSUPPORTED, "only the CPU library widens codes");
#endif
}

fb_status fb_dequantize(const fb_weight* weight, uintptr_t out, fb_dtype dtype, int32_t target,
                        uintptr_t stream) {
  FB_TRY(fb_check_weight(weight));
  FB_TRY(fb_check_dtype(dtype));
  if (!fb_element_count(weight)) return FB_OK;
  FB_REQUIRE(out, "dequantize: no output");
  if (fb_is_trellis(weight)) {
    const fb_rotated_rows job = {*weight, NULL, 0, weight->rows, (void*)out, dtype};
    FB_RETURN_ON_TARGET(target, stream, fb_backend_decode_rotated(context, &job));
  }
  FB_RETURN_ON_TARGET(target, stream, fb_backend_dequantize(context, weight, (void*)out, dtype));
}

fb_status fb_embedding(const fb_weight* weight, uintptr_t indices, int32_t index_bytes,
                       int64_t count, uintptr_t out, fb_dtype dtype, int32_t target,
                       uintptr_t stream) {
  FB_TRY(fb_check_weight(weight));
  FB_TRY(fb_check_dtype(dtype));
  FB_REQUIRE(index_bytes == 4 || index_bytes == 8, "embedding: indices of %d bytes", index_bytes);
  FB_REQUIRE(count >= 0, "embedding: a negative count");
  if (!count || !weight->cols) return FB_OK;
  FB_REQUIRE(indices && out, "embedding: no indices or no output");
  if (fb_is_trellis(weight)) {
    const fb_rotated_rows job = {*weight, (const void*)indices, index_bytes,
                                 count,   (void*)out,           dtype};
    FB_RETURN_ON_TARGET(target, stream, fb_backend_decode_rotated(context, &job));
  }
  FB_RETURN_ON_TARGET(target, stream,
                      fb_backend_embedding(context, weight, (const void*)indices, index_bytes,
                                           count, (void*)out, dtype));
}

fb_status fb_read(uintptr_t address, int64_t bytes, uintptr_t sink, int32_t target,
                  uintptr_t stream) {
  FB_REQUIRE(address && sink && bytes > 0, "read: nothing to read, or no sink");
  FB_RETURN_ON_TARGET(target, stream,
                      fb_backend_read(context, (const void*)address, bytes, (void*)sink));
}
