// The formats' levels as device tables, and the rounding of a value to four bits.
#pragma once

#include "common/levels.h"
#include "xpu/elements.hpp"

namespace fb {

constexpr int kLevels4Bit = 16;
constexpr float kLevelsByCode[][kLevels4Bit] = {{FB_NF4_LEVELS}, {FB_FP4_LEVELS}};  // by encoder

// By whether the map is signed.
constexpr float kDynamicMaps[][FB_TABLE_LEVELS] = {{FB_UNSIGNED_MAP_LEVELS},
                                                   {FB_SIGNED_MAP_LEVELS}};

// The code of a normalised value. Comparing it with every threshold needs no memory access.
FB_DEVICE int encode_4bit(fb_encoder encoder, float u) {
  constexpr float kNf4[] = {FB_NF4_THRESHOLDS}, kFp4[] = {FB_FP4_THRESHOLDS};
  constexpr int kFp4Codes[] = {FB_FP4_CODE_OF_RANK};
  int code = encoder == FB_NF4 ? 0 : kFp4Codes[0];
#pragma unroll
  for (int rank = 0; rank < kLevels4Bit - 1; rank++)
    if (u > (encoder == FB_NF4 ? kNf4[rank] : kFp4[rank]))
      code = encoder == FB_NF4 ? rank + 1 : kFp4Codes[rank + 1];
  return code;
}

}  // namespace fb
