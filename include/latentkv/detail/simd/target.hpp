// Chooses the instruction set for which this translation unit builds the CPU kernels.
//
// By default that is the best one the compiler's flags allow. Defining LATENTKV_TARGET as one of
// the values below, before any include, builds for that set whatever the flags; the caller must
// then check the CPU before running the code.
//
// Kernel code stands between LATENTKV_BEGIN_TARGET and LATENTKV_END_TARGET, after all includes, and
// in the inline namespace LATENTKV_ISA. So no inline function that other code shares is ever
// compiled with instructions the CPU may lack, and units built for different sets link together.
#pragma once

#define LATENTKV_TARGET_PORTABLE 1
#define LATENTKV_TARGET_AVX2 2
#define LATENTKV_TARGET_AVX512 3
#define LATENTKV_TARGET_AVX512_VNNI 4
#define LATENTKV_TARGET_NEON 5

#ifndef LATENTKV_TARGET
#if defined(__AVX512BW__) && defined(__AVX512VNNI__)
#define LATENTKV_TARGET LATENTKV_TARGET_AVX512_VNNI
#elif defined(__AVX512BW__)
#define LATENTKV_TARGET LATENTKV_TARGET_AVX512
#elif defined(__AVX2__) && defined(__FMA__) && defined(__F16C__)
#define LATENTKV_TARGET LATENTKV_TARGET_AVX2
#elif defined(__aarch64__)
#define LATENTKV_TARGET LATENTKV_TARGET_NEON
#else
#define LATENTKV_TARGET LATENTKV_TARGET_PORTABLE
#endif
#endif

#if LATENTKV_TARGET == LATENTKV_TARGET_AVX512_VNNI
#define LATENTKV_ISA avx512vnni
#define LATENTKV_FEATURES "avx2,fma,f16c,avx512f,avx512bw,avx512vnni"
#elif LATENTKV_TARGET == LATENTKV_TARGET_AVX512
#define LATENTKV_ISA avx512
#define LATENTKV_FEATURES "avx2,fma,f16c,avx512f,avx512bw"
#elif LATENTKV_TARGET == LATENTKV_TARGET_AVX2
#define LATENTKV_ISA avx2
#define LATENTKV_FEATURES "avx2,fma,f16c"
#elif LATENTKV_TARGET == LATENTKV_TARGET_NEON
#define LATENTKV_ISA neon
#else
#define LATENTKV_ISA portable
#endif

#define LATENTKV_QUOTE(text) #text
#define LATENTKV_STRING(text) LATENTKV_QUOTE(text)
#define LATENTKV_PRAGMA(text) _Pragma(LATENTKV_STRING(text))

// A unit that defines LATENTKV_EMULATED_INTRINSICS has declared the intrinsics itself, in software.
#if !defined(LATENTKV_FEATURES) || defined(LATENTKV_EMULATED_INTRINSICS)
#define LATENTKV_BEGIN_TARGET
#define LATENTKV_END_TARGET
#elif defined(__clang__)
#define LATENTKV_BEGIN_TARGET \
  LATENTKV_PRAGMA(            \
      clang attribute push(__attribute__((target(LATENTKV_FEATURES))), apply_to = function))
#define LATENTKV_END_TARGET LATENTKV_PRAGMA(clang attribute pop)
#else
#define LATENTKV_BEGIN_TARGET \
  LATENTKV_PRAGMA(GCC push_options) LATENTKV_PRAGMA(GCC target(LATENTKV_FEATURES))
#define LATENTKV_END_TARGET LATENTKV_PRAGMA(GCC pop_options)
#endif

// Register tiles stay in registers only if their loops are unrolled and their helpers inlined.
// Instrumented builds gain nothing from that, and would take many times longer to compile.
#if defined(LATENTKV_COMPACT_KERNELS) || defined(LATENTKV_EMULATED_INTRINSICS)
#define LATENTKV_UNROLL
#define LATENTKV_UNROLL_4
#define LATENTKV_INLINE inline
#else
#define LATENTKV_UNROLL LATENTKV_PRAGMA(GCC unroll 16)
#define LATENTKV_UNROLL_4 LATENTKV_PRAGMA(GCC unroll 4)
#define LATENTKV_INLINE [[gnu::always_inline]] inline
#endif
