// The random number generators of the devices.
//
// As on CUDA, the state is a seed and an offset, and each random kernel moves the offset on. The kernel itself
// draws from a throwaway CPU generator made from the two. So one seed gives the same numbers on every device,
// other numbers than on the CPU, and the CPU's own generator is left alone.
#pragma once

#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>

#include "host_views.h"

namespace simcuda {

class DeviceGenerator final : public c10::GeneratorImpl {
 public:
  explicit DeviceGenerator(DeviceIndex device) : GeneratorImpl(cuda(device), c10::DispatchKeySet(DispatchKey::CUDA)) {}

  at::Generator generator_for_next_kernel() {
    const std::lock_guard<std::mutex> lock(mutex_);
    state_.offset += 4;  // CUDA's offsets are multiples of 4.
    return at::detail::createCPUGenerator(scramble(scramble(state_.seed) + state_.offset));
  }

  void set_current_seed(uint64_t seed) override {
    state_ = {.seed = seed, .offset = 0};
  }

  uint64_t current_seed() const override {
    return state_.seed;
  }

  uint64_t seed() override {
    set_current_seed(c10::detail::getNonDeterministicRandom(/*is_cuda=*/true));
    return state_.seed;
  }

  void set_offset(uint64_t offset) override {
    state_.offset = offset;
  }

  uint64_t get_offset() const override {
    return state_.offset;
  }

  void set_state(const c10::TensorImpl& bytes) override {
    at::detail::check_rng_state(bytes);
    TORCH_CHECK(bytes.numel() == sizeof(State), "RNG state is wrong size");
    std::memcpy(&state_, bytes.data(), sizeof(State));
  }

  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    const at::TensorBase bytes = at::detail::empty_cpu({sizeof(State)}, c10::kByte);
    std::memcpy(bytes.mutable_data_ptr(), &state_, sizeof(State));
    return bytes.getIntrusivePtr();
  }

 private:
  struct State {
    uint64_t seed = c10::default_rng_seed_val;
    uint64_t offset = 0;
  };

  // This is SplitMix64. The CPU's generator uses only the low 32 bits of a seed, so all bits must reach those.
  static uint64_t scramble(uint64_t value) {
    value += 0x9E3779B97F4A7C15;
    value = (value ^ (value >> 30)) * 0xBF58476D1CE4E5B9;
    value = (value ^ (value >> 27)) * 0x94D049BB133111EB;
    return value ^ (value >> 31);
  }

  DeviceGenerator* clone_impl() const override {
    auto* clone = new DeviceGenerator(device().index());
    clone->state_ = state_;
    return clone;
  }

  State state_;
};

inline auto& default_generators = immortal<std::map<DeviceIndex, at::Generator>>();

// As on CUDA, a generator that nobody seeds differs from run to run.
inline const at::Generator& default_generator(DeviceIndex device) {
  Lock lock;
  at::Generator& generator = default_generators[device];
  if (!generator.defined()) {
    generator = at::make_generator<DeviceGenerator>(device);
    generator.seed();
  }
  return generator;
}

// What a CPU kernel gets in place of its `generator` argument.
inline at::Generator host_generator(const c10::IValue& argument, DeviceIndex device) {
  const at::Generator generator = argument.isGenerator() ? argument.toGenerator() : default_generator(device);
  TORCH_CHECK(
      generator.device().is_cuda(),
      "Expected a 'cuda' device type for generator but found '", generator.device().type(), "'");
  return generator.get<DeviceGenerator>()->generator_for_next_kernel();
}

}  // namespace simcuda
