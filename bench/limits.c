// One core's limits, to set the kernels' speed against. Run one copy on each core at once:
//   cc -O2 -mavx2 bench/limits.c -o target/limits && (target/limits & target/limits; wait)
// For the AVX-512 kernels without VNNI, add -mavx512bw, and for those with it -mavx512vnni too.
#include <immintrin.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#ifdef __AVX512BW__
#define V "%%zmm"
#define BYTES 64
#else
#define V "%%ymm"
#define BYTES 32
#endif

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

int main(void) {
    const long rounds = 200000000;
    double began = now();
    for (long round = 0; round < rounds; round++)
        __asm__ volatile(".irp sum,2,3,4,5,6,7,8,9,10,11\n"
#ifdef __AVX512VNNI__
                         "vpdpbusd " V "0, " V "1, " V "\\sum\n"
#else
                         "vpmaddubsw " V "0, " V "1, " V "15\n"
                         "vpaddw " V "15, " V "\\sum, " V "\\sum\n"
#endif
                         ".endr" ::: "xmm2", "xmm3", "xmm4", "xmm5", "xmm6", "xmm7", "xmm8", "xmm9",
                         "xmm10", "xmm11", "xmm15");
    double pairs = rounds * 10 / (now() - began) / 1e9;
    printf("%.0f G multiply-adds/s in 8 bits, %.0f in 16 bits\n", BYTES * pairs, BYTES / 2 * pairs);

    const size_t bytes = (size_t)1 << 29;
    __m256i *data = memset(aligned_alloc(64, bytes), 1, bytes), sum = _mm256_setzero_si256();
    began = now();
    for (int pass = 0; pass < 20; pass++)
        for (size_t at = 0; at < bytes / sizeof sum; at++)
            sum = _mm256_add_epi32(sum, data[at]);
    printf("%.1f GB/s from memory\n", 20 * bytes / (now() - began) / 1e9);
    return _mm256_testz_si256(sum, sum);
}
