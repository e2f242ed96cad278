/* The tasks of hadamard.h, for every backend. A team of threads does one together, in two buffers
 * that they share. On the CPU a team is one thread.
 *
 * The including file supplies FB_TEAM, which declares a function, and
 *   fb_team           a thread's place: `x` of `width` along a row, and `y` of `height` across
 *   fb_team_sync      a barrier
 *   fb_team_load      an element of any dtype, and fb_team_store
 * and perhaps a faster FB_TEAM_DOWN, FB_TEAM_HADAMARD and FB_TEAM_SCALED. It has included
 * hadamard.h.
 */

#define FB_ALONG(i, count) for (int i = team->x; i < (count); i += team->width)
#define FB_ACROSS(i, count) for (int i = team->y; i < (count); i += team->height)

#ifndef FB_TEAM_DOWN
#define FB_TEAM_DOWN fb_rotate_down
#endif
#ifndef FB_TEAM_HADAMARD
#define FB_TEAM_HADAMARD fb_hadamard
#endif

/* Stores the thread's own columns of a run, times their scales and then the run's. */
#ifndef FB_TEAM_SCALED
#define FB_TEAM_SCALED(out, dtype, first, values, scales, scale, count) \
  FB_ALONG(k, count)                                                    \
  fb_team_store(out, dtype, (first) + k,                                \
                FB_MUL(FB_MUL((values)[k].value, (scales)[k].value), scale))
#endif

FB_TEAM void fb_butterflies(const fb_team* team, const fb_float_word* __restrict from,
                            fb_float_word* __restrict to, int half) {
  FB_ALONG(i, half) {
    to[i].value = from[2 * i].value + from[2 * i + 1].value;
    to[half + i].value = from[2 * i].value - from[2 * i + 1].value;
  }
}

/* Transforms `rows` blocks of `size`, and returns the buffer that has the result. Each pass pairs
 * neighbours, which is the arithmetic of strides 1, 2, 4 and so on. */
FB_TEAM fb_float_word* fb_hadamard(const fb_team* team, fb_float_word* from, fb_float_word* to,
                                   int rows, int size) {
  for (int stride = 1; stride < size; stride *= 2) {
    fb_team_sync(team);
    FB_ACROSS(row, rows) fb_butterflies(team, from + row * size, to + row * size, size / 2);
    fb_float_word* const done = to;
    to = from, from = done;
  }
  fb_team_sync(team);
  return from;
}

FB_TEAM void fb_rotate_stretch(const fb_team* team, const fb_hadamard_job* job, int64_t task,
                               fb_float_word* values, fb_float_word* spare) {
  const int64_t stretches = fb_ceil_div(job->count, FB_ROTATION_STRETCH), row = task / stretches;
  const int64_t first = (task - row * stretches) * FB_ROTATION_STRETCH;
  const int size = job->size, count = (int)fb_min(FB_ROTATION_STRETCH, job->count - first);
  const int blocks = (count + size - 1) / size;
  const int64_t scales =
      fb_expert_of_row(job->offsets, job->groups, row) * job->expert_stride + first;
  const fb_rows from = job->from, to = job->to, addend = job->addend;

  FB_ACROSS(block, blocks) FB_ALONG(i, size) {
    const int at = block * size + i;
    float value = 0;
    if (!job->inwards || at < count)
      value = fb_team_load(from.address, from.dtype, row * from.stride + first + at) * job->gain;
    if (job->inwards && at < count)
      value *= fb_number_at(job->scales, job->scale_type, scales + at, 0);
    values[at].value = value;
  }
  const fb_float_word* rotated = fb_hadamard(team, values, spare, blocks, size);
  FB_ACROSS(block, blocks) FB_ALONG(i, size) {
    const int at = block * size + i;
    float value = rotated[at].value;
    if (!job->inwards) {
      if (at >= count) continue;
      value *= fb_number_at(job->scales, job->scale_type, scales + at, 0);
      if (addend.address)
        value += fb_team_load(addend.address, addend.dtype, row * addend.stride + first + at);
    }
    fb_team_store((void*)to.address, to.dtype, row * to.stride + first + at, value);
  }
  fb_team_sync(team);
}

/* Rows `first` to `first + height` of the transform down one block of levels, as floats. Integers
 * make it exact, so it does not depend on the height. */
FB_TEAM void fb_rotate_down(const fb_team* team, const fb_weight* levels, int block_rows,
                            int64_t first, int64_t col, int height, int size, fb_float_word* sums,
                            fb_float_word* spare) {
  const int within = (int)(first % block_rows);
  FB_ACROSS(i, height) {
    fb_float_word *sum = sums + i * size, *level = spare + i * size;
    FB_ALONG(k, size) sum[k].bits = 0;
    for (int j = i; j < block_rows; j += height) {
      const float units = fb_has_odd_bits(j & within) ? -FB_LEVEL_UNITS : FB_LEVEL_UNITS;
      const int64_t row = first - within + j;
      FB_ALONG(k, size) {
        level[k].value =
            fb_trellis_level_at(&levels->format, fb_tiles_of_row(levels, row), row, col + k);
      }
      FB_ALONG(k, size) sum[k].bits += (uint32_t)(int32_t)(level[k].value * units);
    }
  }
  for (int stride = 1; stride < height; stride *= 2) {
    fb_team_sync(team);
    FB_ACROSS(pair, height / 2) {
      fb_float_word *upper = sums + (pair + (pair & -stride)) * size,
                    *lower = upper + stride * size;
      FB_ALONG(k, size) {
        const uint32_t a = upper[k].bits, b = lower[k].bits;
        upper[k].bits = a + b, lower[k].bits = a - b;
      }
    }
  }
  fb_team_sync(team);
  FB_ACROSS(i, height) FB_ALONG(k, size) {
    sums[i * size + k].value = (float)(int32_t)sums[i * size + k].bits * (1 / FB_LEVEL_UNITS);
  }
}

FB_TEAM void fb_decode_strip(const fb_team* team, const fb_rotated_rows* job, int64_t task,
                             int room, fb_float_word* values, fb_float_word* spare) {
  const fb_weight* w = &job->weight;
  const int size = (int)w->blocksize, height = fb_strip_height(job, room);
  const int64_t across = fb_ceil_div(w->cols, fb_strip_width(job));
  const int64_t strip = task / across, col = task % across * fb_strip_width(job);
  const int count = (int)fb_min(fb_strip_width(job), w->cols - col);
  const int blocks = (count + size - 1) / size, width = blocks * size;
  int64_t row, out_row = strip;
  if (job->indices) {
    row = job->index_bytes == 4 ? ((const int32_t*)job->indices)[strip]
                                : ((const int64_t*)job->indices)[strip];
  } else {
    const int64_t strips = fb_ceil_div(fb_section_rows(w), height);
    row = out_row = strip / strips * fb_section_rows(w) + strip % strips * height;
  }
  if (row < 0 || row >= w->rows) {
    FB_ACROSS(i, 1) FB_ALONG(k, count) {
      fb_team_store(job->out, job->dtype, out_row * w->cols + col + k, fb_bits_float(0x7fc00000));
    }
    return;
  }

  const int64_t section = row / fb_section_rows(w), within = row % fb_section_rows(w);
  fb_weight levels = fb_levels_of(w, section); /* counted over all matrices */
  levels.format.sections = 1;
  FB_TEAM_DOWN(team, &levels, w->format.block_rows, within, col, height, width, values, spare);
  const fb_float_word* rotated = FB_TEAM_HADAMARD(team, values, spare, height * blocks, size);
  fb_float_word* scales = rotated == values ? spare : values;
  FB_ACROSS(i, 1) FB_ALONG(k, count) {
    scales[k].value =
        fb_number_at(w->parts[FB_INPUT_SCALES], w->format.scales, section * w->cols + col + k, 0);
  }
  fb_team_sync(team);
  const int rows = (int)fb_min(height, fb_section_rows(w) - within);
  const fb_rows out = {job->out, w->cols, job->dtype};
  FB_ACROSS(i, rows) {
    const float scale = FB_MUL(fb_number_at(w->parts[FB_SCALES], w->format.scales, row + i, 0),
                               fb_rotation_gain(w));
    FB_TEAM_SCALED((void*)out.address, out.dtype, (out_row + i) * out.stride + col,
                   rotated + i * width, scales, scale, count);
  }
  fb_team_sync(team);
}
