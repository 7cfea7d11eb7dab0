// Which matrix element each register of each lane holds, as the vendors describe their
// instructions. Written apart from the kernels' own index formulas, so that a mistake in those
// cannot cancel out; lane_layouts_test.cpp compares these with the vendors' tables.
#pragma once

namespace latentkv::emulator {

struct Cell {
  int row;
  int col;

  bool operator==(const Cell&) const = default;
};

/// The operands of C (M x N) += A (M x K) * B (K x N), with M = K = 16. 16-bit element e lies in
/// register e / 2, the low half first.
struct MmaLayout {
  static constexpr int kLanes = 32;
  static constexpr int kColumns = 8;
  static constexpr int kElementsA = 8;
  static constexpr int kElementsB = 4;
  static constexpr int kElementsC = 4;

  static constexpr Cell a(int lane, int element) {
    return {(lane >> 2) + (element & 2) * 4, (lane & 3) * 2 + (element & 1) + (element & 4) * 2};
  }
  static constexpr Cell b(int lane, int element) {
    return {(lane & 3) * 2 + (element & 1) + (element & 2) * 4, lane >> 2};
  }
  static constexpr Cell c(int lane, int element) { return a(lane, element); }
};

/// The registers of wgmma.m64nNk16, for the 128 threads of a warpgroup: A, and the accumulator.
struct WgmmaLayout {
  static constexpr int kThreads = 128;
  static constexpr int kElementsA = 8;

  static constexpr Cell c(int thread, int element) {
    return {(thread >> 5) * 16 + (thread >> 2 & 7) + (element & 2) * 4,
            (element >> 2) * 8 + (thread & 3) * 2 + (element & 1)};
  }
  static constexpr Cell a(int thread, int element) { return c(thread, element); }
};

struct MfmaLayout {
  static constexpr int kLanes = 64;
  static constexpr int kColumns = 16;
  static constexpr int kElementsA = 4;
  static constexpr int kElementsB = 4;
  static constexpr int kElementsC = 4;

  static constexpr Cell a(int lane, int element) { return {lane & 15, (lane >> 4) * 4 + element}; }
  static constexpr Cell b(int lane, int element) { return {(lane >> 4) * 4 + element, lane & 15}; }
  static constexpr Cell c(int lane, int element) { return b(lane, element); }
};

struct WmmaLayout {
  static constexpr int kLanes = 32;
  static constexpr int kColumns = 16;
  static constexpr int kElementsA = 16;
  static constexpr int kElementsB = 16;
  static constexpr int kElementsC = 8;

  static constexpr Cell a(int lane, int element) { return {lane & 15, element}; }
  static constexpr Cell b(int lane, int element) { return {element, lane & 15}; }
  static constexpr Cell c(int lane, int element) { return {element * 2 + (lane >> 4), lane & 15}; }
};

struct Rdna4WmmaLayout {
  static constexpr int kLanes = 32;
  static constexpr int kColumns = 16;
  static constexpr int kElementsA = 8;
  static constexpr int kElementsB = 8;
  static constexpr int kElementsC = 8;

  static constexpr Cell a(int lane, int element) {
    return {lane & 15, (element & 4) * 2 + (lane >> 4) * 4 + (element & 3)};
  }
  static constexpr Cell b(int lane, int element) { return {a(lane, element).col, lane & 15}; }
  static constexpr Cell c(int lane, int element) { return {(lane >> 4) * 8 + element, lane & 15}; }
};

/// ldmatrix.x4: the lane whose address is read, and the 16-bit offset from that address.
constexpr Cell ldmatrix_source(bool transposed, int lane, int element) {
  const int first_lane = (element >> 1) * 8;
  const int across = (lane & 3) * 2 + (element & 1);
  const int down = lane >> 2;
  return transposed ? Cell{first_lane + across, down} : Cell{first_lane + down, across};
}

}  // namespace latentkv::emulator
