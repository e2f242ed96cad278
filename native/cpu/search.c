#include "cpu/formats.h"

fb_status fb_encode_search(const fb_quantize_job* job) {
  (void)job;
  return fb_fail(FB_UNSUPPORTED, "the search has no CPU kernel yet");
}
