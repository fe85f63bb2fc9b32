// RMSNorm over the last axis, reading each row from memory once and computing in float.
#include <math.h>
#include <stdint.h>

// Elements in one pass of a vector loop.
#define BLOCK 32
// A larger output would not stay in the cache, so it is written past it.
#define MIN_STREAMED_BYTES (16 << 20)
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

// Each of these handles a row's whole blocks: the sum of squares, and the scaled store.
#if defined(__AVX2__) && defined(__F16C__)
#include <immintrin.h>

static inline __m256 load_float32(const float *at) { return _mm256_loadu_ps(at); }

static inline __m256 load_float16(const uint16_t *at) {
    return _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)at));
}

static inline __m256 load_bfloat16(const uint16_t *at) {
    __m256i wide = _mm256_cvtepu16_epi32(_mm_loadu_si128((const __m128i *)at));
    return _mm256_castsi256_ps(_mm256_slli_epi32(wide, 16));
}

static inline void store_float32(float *at, __m256 values, int stream) {
    stream ? _mm256_stream_ps(at, values) : _mm256_storeu_ps(at, values);
}

static inline void store_halves(uint16_t *at, __m128i halves, int stream) {
    stream ? _mm_stream_si128((__m128i *)at, halves) : _mm_storeu_si128((__m128i *)at, halves);
}

static inline void store_float16(uint16_t *at, __m256 values, int stream) {
    store_halves(at, _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT), stream);
}

static inline void store_bfloat16(uint16_t *at, __m256 values, int stream) {
    __m256i bits = _mm256_castps_si256(values);
    __m256i odd = _mm256_and_si256(_mm256_srli_epi32(bits, 16), _mm256_set1_epi32(1));
    bits = _mm256_srli_epi32(_mm256_add_epi32(bits, _mm256_add_epi32(odd, _mm256_set1_epi32(0x7fff))), 16);
    __m256i nan = _mm256_castps_si256(_mm256_cmp_ps(values, values, _CMP_UNORD_Q));
    bits = _mm256_blendv_epi8(bits, _mm256_set1_epi32(0x7fc0), nan);
    store_halves(at, _mm_packus_epi32(_mm256_castsi256_si128(bits), _mm256_extracti128_si256(bits, 1)), stream);
}

#define SUM_BLOCKS(KIND, LOAD)                                                                     \
    __m256 parts[BLOCK / 8] = {0};                                                                 \
    for (int64_t at = 0; at < whole; at += BLOCK)                                                  \
        for (int part = 0; part < BLOCK / 8; part++) {                                             \
            __m256 values = load_##KIND(x + at + 8 * part);                                        \
            parts[part] += values * values;                                                        \
        }                                                                                          \
    __m256 lanes = (parts[0] + parts[1]) + (parts[2] + parts[3]);                                  \
    for (int lane = 0; lane < 8; lane++) sum += lanes[lane];

// The next row is fetched meanwhile, so that reading and writing overlap.
#define STORE_BLOCKS(KIND, LOAD, STORE)                                                            \
    int stream = large && (uintptr_t)y % 32 == 0;                                                  \
    for (int64_t at = 0; at < whole; at += 16) {                                                   \
        __builtin_prefetch(x + row_stride + at);                                                   \
        for (int64_t in = at; in < at + 16; in += 8)                                               \
            store_##KIND(y + in, load_##KIND(x + in) * scale * _mm256_loadu_ps(weight + in), stream); \
    }

#define FINISH_STORES() _mm_sfence()
#else
// Independent partial sums let the compiler vectorise without being allowed to reorder.
#define SUM_BLOCKS(KIND, LOAD)                                                                     \
    float lanes[BLOCK] = {0};                                                                      \
    for (int64_t at = 0; at < whole; at += BLOCK)                                                  \
        for (int lane = 0; lane < BLOCK; lane++) lanes[lane] += LOAD(x[at + lane]) * LOAD(x[at + lane]); \
    for (int lane = 0; lane < BLOCK; lane++) sum += lanes[lane];

#define STORE_BLOCKS(KIND, LOAD, STORE)                                                            \
    for (int64_t at = 0; at < whole; at++) y[at] = STORE(LOAD(x[at]) * scale * weight[at]);

#define FINISH_STORES()
#endif

#define RMS_NORM(KIND, TYPE, LOAD, STORE)                                                          \
    void rms_norm_##KIND(const TYPE *restrict input, const float *restrict weight,                 \
                         TYPE *restrict output, int64_t rows, int64_t width, int64_t row_stride,   \
                         float eps, int threads) {                                                 \
        int64_t whole = width - width % BLOCK;                                                     \
        int large = rows * width * sizeof(TYPE) >= MIN_STREAMED_BYTES;                             \
        int parallel = threads > 1 && rows * width > MIN_PARALLEL_ELEMENTS;                        \
        _Pragma("omp parallel num_threads(threads) if(parallel)") {                                \
            _Pragma("omp for nowait") for (int64_t row = 0; row < rows; row++) {                   \
                const TYPE *x = input + row * row_stride;                                          \
                TYPE *y = output + row * width;                                                    \
                float sum = 0;                                                                     \
                SUM_BLOCKS(KIND, LOAD)                                                             \
                for (int64_t at = whole; at < width; at++) sum += LOAD(x[at]) * LOAD(x[at]);       \
                float scale = 1 / sqrtf(sum / width + eps);                                        \
                STORE_BLOCKS(KIND, LOAD, STORE)                                                    \
                for (int64_t at = whole; at < width; at++) y[at] = STORE(LOAD(x[at]) * scale * weight[at]); \
            }                                                                                      \
            FINISH_STORES();                                                                       \
        }                                                                                          \
    }

RMS_NORM(float32, float, same, same)
RMS_NORM(bfloat16, uint16_t, from_bf16, to_bf16)
RMS_NORM(float16, uint16_t, from_fp16, to_fp16)
