// The wgmma.mma_async instructions, for N of 64, 128 and 256. Inline assembly needs each register
// spelled out, hence the macros.
#pragma once

#include <cstdint>

#include "gpu/mma.hpp"

// clang-format off
#define LATENTKV_ACC_4(at) "+f"(acc[(at)]), "+f"(acc[(at) + 1]), "+f"(acc[(at) + 2]), "+f"(acc[(at) + 3])
#define LATENTKV_ACC_8(at) LATENTKV_ACC_4(at), LATENTKV_ACC_4((at) + 4)
#define LATENTKV_ACC_16(at) LATENTKV_ACC_8(at), LATENTKV_ACC_8((at) + 8)
#define LATENTKV_ACC_32(at) LATENTKV_ACC_16(at), LATENTKV_ACC_16((at) + 16)
#define LATENTKV_ACC_64(at) LATENTKV_ACC_32(at), LATENTKV_ACC_32((at) + 32)
#define LATENTKV_ACC_128(at) LATENTKV_ACC_64(at), LATENTKV_ACC_64((at) + 64)

#define LATENTKV_OPERANDS_32 \
  "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19, " \
  "%20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define LATENTKV_OPERANDS_64 LATENTKV_OPERANDS_32 \
  ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, %48, " \
  "%49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define LATENTKV_OPERANDS_128 LATENTKV_OPERANDS_64 \
  ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, %80, " \
  "%81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95, %96, %97, %98, " \
  "%99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111, %112, %113, " \
  "%114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"

// One instruction. `rest` is its text after the accumulator, and `flag` the operand that says
// whether to accumulate. The variadic arguments are the inputs.
#define LATENTKV_WGMMA(count, shape, type, flag, rest, ...)                                   \
  asm volatile("{\n"                                                                          \
               ".reg .pred accumulate;\n"                                                     \
               "setp.ne.b32 accumulate, " flag ", 0;\n"                                       \
               "wgmma.mma_async.sync.aligned." shape ".f32." type "." type                    \
               " {" LATENTKV_OPERANDS_##count "}, " rest ";\n"                                \
               "}"                                                                            \
               : LATENTKV_ACC_##count(0)                                                      \
               : __VA_ARGS__)

#define LATENTKV_WGMMA_OF_TYPE(count, shape, ...)                                             \
  if constexpr (Type == DType::f16) {                                                         \
    LATENTKV_WGMMA(count, shape, "f16", __VA_ARGS__);                                         \
  } else {                                                                                    \
    LATENTKV_WGMMA(count, shape, "bf16", __VA_ARGS__);                                        \
  }

// Defines both forms for an accumulator of `count` registers. The last seven arguments name the
// input operands, which follow the accumulator's. After the predicate come the scales of A and B,
// the transpose flag of A (only for A in shared memory), and that of B.
#define LATENTKV_DEFINE_WGMMA(count, shape, flag, trans_b, desc_b, a0, a1, a2, a3)            \
  template <DType Type, bool TransposedB>                                                     \
  LATENTKV_DEVICE void wgmma(float (&acc)[count], std::uint64_t a, std::uint64_t b,           \
                             bool accumulate) {                                               \
    LATENTKV_WGMMA_OF_TYPE(count, shape, flag,                                                \
                           a0 ", " desc_b ", accumulate, 1, 1, 0, " trans_b,                  \
                           "r"(int{accumulate}), "n"(int{TransposedB}), "l"(b), "l"(a))       \
  }                                                                                           \
  template <DType Type, bool TransposedB>                                                     \
  LATENTKV_DEVICE void wgmma(float (&acc)[count], const Operand<4>& a, std::uint64_t b,       \
                             bool accumulate) {                                               \
    LATENTKV_WGMMA_OF_TYPE(count, shape, flag,                                                \
                           "{" a0 ", " a1 ", " a2 ", " a3 "}, " desc_b ", accumulate, 1, 1, " \
                           trans_b,                                                           \
                           "r"(int{accumulate}), "n"(int{TransposedB}), "l"(b),               \
                           "r"(a.words[0]), "r"(a.words[1]), "r"(a.words[2]), "r"(a.words[3])) \
  }

namespace latentkv::detail::gpu::sm90 {

LATENTKV_DEFINE_WGMMA(32, "m64n64k16", "%32", "%33", "%34", "%35", "%36", "%37", "%38")
LATENTKV_DEFINE_WGMMA(64, "m64n128k16", "%64", "%65", "%66", "%67", "%68", "%69", "%70")
LATENTKV_DEFINE_WGMMA(128, "m64n256k16", "%128", "%129", "%130", "%131", "%132", "%133", "%134")

}  // namespace latentkv::detail::gpu::sm90
// clang-format on
