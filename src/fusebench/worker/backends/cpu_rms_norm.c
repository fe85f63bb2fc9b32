// RMSNorm over the last axis, reading each row from memory once and computing in float.
#include <math.h>
#include <stdint.h>

// Independent partial sums let the compiler vectorise without being allowed to reorder.
#define LANES 32
#define MIN_PARALLEL_ELEMENTS 32768

typedef union { uint32_t bits; float value; } word;

static inline float same(float value) { return value; }

static inline float from_bf16(uint16_t bits) { return (word){.bits = (uint32_t)bits << 16}.value; }

static inline uint16_t to_bf16(float value) {
    uint32_t bits = (word){.value = value}.bits;
    return value != value ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

// fp16 goes through integer arithmetic too: few compilers vectorise _Float16.
static inline float from_fp16(uint16_t bits) {
    uint32_t size = (uint32_t)(bits & 0x7fff) << 13;
    uint32_t finite = (word){.value = (word){.bits = size}.value * 0x1p112f}.bits;
    uint32_t top = size >= 0x0f800000 ? 0x7f800000 : 0;
    return (word){.bits = finite | top | (uint32_t)(bits & 0x8000) << 16}.value;
}

static inline uint16_t to_fp16(float value) {
    uint32_t bits = (word){.value = value}.bits, size = bits & 0x7fffffff;
    // Adding 0.5 leaves a subnormal's ten bits, rounded, at the bottom of the float.
    uint32_t subnormal = (word){.value = (word){.bits = size}.value + 0.5f}.bits - 0x3f000000;
    uint32_t normal = (size - 0x38000000 + 0xfff + (size >> 13 & 1)) >> 13;
    uint32_t half = size < 0x38800000 ? subnormal : normal;
    half = size >= 0x47800000 ? 0x7c00 : half;
    half = size > 0x7f800000 ? 0x7e00 : half;
    return half | (bits >> 16 & 0x8000);
}

#define RMS_NORM(NAME, TYPE, LOAD, STORE)                                                          \
    void NAME(const TYPE *restrict input, const float *restrict weight, TYPE *restrict output,    \
              int64_t rows, int64_t width, int64_t row_stride, float eps, int threads) {           \
        _Pragma("omp parallel for num_threads(threads) if(threads > 1 && rows * width > MIN_PARALLEL_ELEMENTS)") \
        for (int64_t row = 0; row < rows; row++) {                                                 \
            const TYPE *x = input + row * row_stride;                                              \
            TYPE *y = output + row * width;                                                        \
            float lanes[LANES] = {0}, sum = 0;                                                     \
            int64_t at = 0;                                                                        \
            for (; at + LANES <= width; at += LANES)                                               \
                for (int lane = 0; lane < LANES; lane++)                                           \
                    lanes[lane] += LOAD(x[at + lane]) * LOAD(x[at + lane]);                        \
            for (; at < width; at++) sum += LOAD(x[at]) * LOAD(x[at]);                             \
            for (int lane = 0; lane < LANES; lane++) sum += lanes[lane];                           \
            float scale = 1 / sqrtf(sum / width + eps);                                            \
            for (at = 0; at < width; at++) y[at] = STORE(LOAD(x[at]) * scale * weight[at]);        \
        }                                                                                          \
    }

RMS_NORM(rms_norm_float32, float, same, same)
RMS_NORM(rms_norm_bfloat16, uint16_t, from_bf16, to_bf16)
RMS_NORM(rms_norm_float16, uint16_t, from_fp16, to_fp16)
