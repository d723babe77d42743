// A GPU in host memory, for a CPU build of torch. __init__.py says what it can and cannot show.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/detail/MPSHooksInterface.h>
#include <ATen/detail/XPUHooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/COW.h>
#include <torch/csrc/distributed/c10d/reducer_timer.hpp>

#include <chrono>
#include <regex>

using namespace c10;
using at::Generator;
using at::Tensor;

// The block of numbers that Python shares. It mirrors `_Shared` in runtime.py.
extern "C" {
struct {
  int64_t allocated, peak, capacity, is_observed, is_capturing;
  // Is told of a launch or a wait. A result other than 0 forbids the wait.
  int (*observe)(int is_wait, const char* what);
} shared;
}

namespace {

constexpr DeviceIndex kDevices = 2;
DeviceType kind;
DispatchKey key;
thread_local DeviceIndex current = 0;
std::recursive_mutex mutex;

void note_launches(const std::string& name, size_t count = 1) {
  while (shared.is_observed && !shared.is_capturing && count--) shared.observe(0, name.c_str());
}

void note_wait(const std::string& name) {
  TORCH_CHECK(!shared.is_capturing, "CUDA error: operation not permitted when stream is capturing");
  TORCH_CHECK(!(shared.is_observed && shared.observe(1, name.c_str())),
              "called a synchronizing CUDA operation");
}

// Memory

struct Block {
  DataPtr memory;
  int64_t bytes;
};

DataPtr on_device(DataPtr memory, int64_t bytes, Device device) {
  std::lock_guard lock(mutex);
  TORCH_CHECK_WITH(OutOfMemoryError, shared.allocated + bytes <= shared.capacity,
                   "CUDA out of memory.");
  shared.peak = std::max(shared.peak, shared.allocated += bytes);
  void* data = memory.get();
  auto release = [](void* block) {
    std::lock_guard lock(mutex);
    shared.allocated -= static_cast<Block*>(block)->bytes;
    delete static_cast<Block*>(block);
  };
  return {data, new Block{std::move(memory), bytes}, release, device};
}

struct DeviceAllocator : Allocator {
  DataPtr allocate(size_t bytes) override {
    return on_device(GetCPUAllocator()->allocate(bytes), bytes, {kind, current});
  }
  bool is_simple_data_ptr(const DataPtr& memory) const override {  // for copy-on-write
    return !impl::cow::is_cow_data_ptr(memory);
  }
  void copy_data(void* to, const void* from, size_t n) const override { memcpy(to, from, n); }
} allocator;

Tensor shaped_like(const Tensor& like, Storage storage, DispatchKey backend) {
  auto made = at::detail::make_tensor<TensorImpl>(std::move(storage), backend, like.dtype());
  made.unsafeGetTensorImpl()->set_sizes_and_strides(like.sizes(), like.strides(),
                                                    like.storage_offset());
  made._set_conj(like.is_conj());
  made._set_neg(like.is_neg());
  return made;
}

// A CPU tensor over the same memory, which it keeps alive.
Tensor host_alias(const Tensor& tensor) {
  auto* owner = new Storage(tensor.storage());
  auto release = [](void* owner) { delete static_cast<Storage*>(owner); };
  DataPtr memory(const_cast<void*>(owner->data()), owner, release, kCPU);
  Storage storage(Storage::use_byte_size_t(), owner->nbytes(), std::move(memory),
                  GetCPUAllocator(), true);
  return shaped_like(tensor, std::move(storage), DispatchKey::CPU);
}

// Takes a kernel's result over, with its memory.
Tensor device_tensor(const Tensor& result, Device device) {
  TORCH_CHECK_TYPE(kind != kMPS || result.scalar_type() != kDouble,
                   "Cannot convert a MPS Tensor to float64 dtype");
  auto* owner = new Storage(result.storage());
  auto release = [](void* owner) { delete static_cast<Storage*>(owner); };
  DataPtr memory(owner->mutable_data(), owner, release, kCPU);
  size_t bytes = owner->nbytes();
  Storage storage(Storage::use_byte_size_t(), bytes, on_device(std::move(memory), bytes, device),
                  &allocator, true);
  return shaped_like(result, std::move(storage), key);
}

// Random numbers

struct DeviceGenerator : GeneratorImpl {
  Generator inner = at::detail::createCPUGenerator();
  explicit DeviceGenerator(DeviceIndex index)
      : GeneratorImpl({kind, index}, DispatchKeySet(key)) {}
  void set_current_seed(uint64_t seed) override { inner.set_current_seed(seed); }
  uint64_t current_seed() const override { return inner.current_seed(); }
  uint64_t seed() override { return inner.seed(); }
  void set_offset(uint64_t) override {}
  uint64_t get_offset() const override { return 0; }
  void set_state(const TensorImpl& state) override {
    inner.unsafeGetGeneratorImpl()->set_state(state);
  }
  intrusive_ptr<TensorImpl> get_state() const override {
    return inner.unsafeGetGeneratorImpl()->get_state();
  }
  void graphsafe_set_state(const intrusive_ptr<GeneratorImpl>& other) override {
    set_state(*other->get_state());
  }
  GeneratorImpl* clone_impl() const override {
    auto* twin = new DeviceGenerator(device_.index());
    twin->inner = inner.clone();
    return twin;
  }
};

Generator default_generators[kDevices];

// While it lives, the CPU's kernels draw the numbers of `generator`.
struct Lending {
  Generator lender, host = at::detail::getDefaultCPUGenerator();
  Tensor hosts_state = host.get_state();
  explicit Lending(Generator generator) : lender(generator) { host.set_state(lender.get_state()); }
  ~Lending() {
    lender.set_state(host.get_state());
    host.set_state(hosts_state);
  }
};

// Kernels

template <typename Function>
IValue map_tensors(const IValue& value, const Function& function) {
  if (value.isTensor()) return value.toTensor().defined() ? function(value.toTensor()) : value;
  if (!value.isList()) return value;
  auto list = value.toList().copy();
  for (size_t i = 0; i < list.size(); i++) list.set(i, map_tensors(list.get(i), function));
  return list;
}

std::vector<Tensor> tensors_in(ArrayRef<IValue> values) {
  std::vector<Tensor> found;
  for (auto& value : values) map_tensors(value, [&](auto& t) { return found.emplace_back(t); });
  return found;
}

// One call of a CPU kernel, on the host's aliases.
struct Call {
  OperatorHandle op;
  torch::jit::Stack arguments, results;
  Generator generator;

  torch::jit::Stack run() const {
    impl::ForceDispatchKeyGuard below_everything(
        default_included_set, default_excluded_set | autograd_dispatch_keyset_with_ADInplaceOrView);
    std::optional<Lending> lending;
    if (generator.defined()) lending.emplace(generator);
    auto stack = arguments;
    op.callBoxed(stack);
    return stack;
  }
};

// A capture runs its kernels for the sake of their shapes, and then takes their effects back.
struct Graph {
  std::vector<Call> calls;
  std::map<StorageImpl*, std::pair<Storage, std::string>> earlier_bytes;
  std::vector<Tensor> earlier_states;
} *capture;

// CUDA's foreach kernels need dense tensors of one dtype, with equal strides across the lists.
size_t launches_of(const std::string& name, ArrayRef<IValue> arguments) {
  if (name.starts_with("empty") || name == "_local_scalar_dense") return 0;
  if (!name.starts_with("_foreach_")) return 1;
  auto firsts = arguments[0].toTensorVector();
  for (auto& list : arguments) {
    auto tensors = list.isTensorList() ? list.toTensorVector() : std::vector<Tensor>();
    for (size_t i = 0; i < tensors.size(); i++) {
      auto &own = tensors[i], &first = firsts[i];
      bool fits = own.is_non_overlapping_and_dense() && own.sizes() == first.sizes() &&
                  own.dtype() == (name == "_foreach_copy_" ? tensors : firsts)[0].dtype();
      for (int64_t axis = 0; fits && axis < own.dim(); axis++)
        fits = own.size(axis) == 1 || own.stride(axis) == first.stride(axis);
      if (!fits) return firsts.size();
    }
  }
  return 1;
}

// Raises for operands on several devices, and notes where the host would wait.
void check_operands(const OperatorHandle& op, const std::string& name, ArrayRef<IValue> arguments,
                    const std::vector<Tensor>& tensors, Device device) {
  auto is_elsewhere = [&](const Tensor& t) {
    return t.device() != device && (t.dim() || !t.is_cpu() || name.starts_with("_fused_"));
  };
  if (name == "copy_" || name == "_foreach_copy_") {
    bool crosses = std::ranges::any_of(tensors, &Tensor::is_cpu) && tensors[0].numel();
    if (crosses && !arguments[2].toBool()) note_wait(tensors[0].is_cpu() ? "read" : "upload");
    return;
  }
  auto checked = tensors;
  bool is_indexing = name == "index" || name.find("index_put") != name.npos;
  if (is_indexing && !tensors[0].is_cpu()) {
    checked = tensors_in(arguments.slice(2));
    for (auto& index : tensors_in(arguments[1]))
      if (index.is_cpu() || index.scalar_type() == kBool)
        note_wait(index.is_cpu() ? "upload" : "mask");
  } else if (op.hasTag(at::Tag::data_dependent_output) ||
             op.hasTag(at::Tag::dynamic_output_shape)) {
    if (name != "repeat_interleave" || arguments.back().isNone()) note_wait(name);
  }
  for (auto& tensor : checked)
    TORCH_CHECK(!is_elsewhere(tensor), "Expected all tensors to be on the same device, but found ",
                device, " and ", tensor.device(), " in ", name);
}

void launch(const OperatorHandle& op, torch::jit::Stack* stack) {
  auto name = op.schema().name().substr(strlen("aten::"));
  auto arguments = torch::jit::pop(*stack, op.schema().arguments().size());
  auto tensors = tensors_in(arguments);
  auto first = std::ranges::find_if(tensors, [](auto& t) { return !t.is_cpu(); });
  Device device = first == tensors.end() ? Device(kind, current) : first->device();
  check_operands(op, name, arguments, tensors, device);
  note_launches(name, launches_of(name, arguments));

  for (size_t i = 0; i < arguments.size(); i++)  // a write ends copy-on-write
    if (auto* alias = op.schema().arguments()[i].alias_info(); alias && alias->isWrite())
      for (auto& tensor : tensors_in(arguments[i])) tensor.storage().mutable_data();

  std::lock_guard lock(mutex);
  Call call{op};
  std::map<TensorImpl*, Tensor> hosts, originals;
  auto to_host = [&](const Tensor& tensor) {
    auto& host = hosts[tensor.unsafeGetTensorImpl()];
    if (host.defined()) return host;
    // A number on the host is passed by value, so a replay does not read it again.
    bool is_baked_in = capture && tensor.is_cpu() && !tensor.dim();
    host = is_baked_in ? tensor.clone() : tensor.is_cpu() ? tensor : host_alias(tensor);
    if (is_baked_in && tensor.unsafeGetTensorImpl()->is_wrapped_number())
      host.unsafeGetTensorImpl()->set_wrapped_number(true);
    originals[host.unsafeGetTensorImpl()] = tensor;
    if (auto& storage = tensor.storage(); capture && !tensor.is_cpu())
      capture->earlier_bytes.try_emplace(storage.unsafeGetStorageImpl(), storage,
                                         std::string((char*)storage.data(), storage.nbytes()));
    return host;
  };
  for (auto& value : arguments) {
    if (value.isDevice() && value.toDevice().has_index()) device = value.toDevice();
    if (value.isGenerator()) {
      call.generator = value.toGenerator();
      TORCH_CHECK(call.generator.device().type() == kind, "Expected a '", kind,
                  "' device type for generator but found '", call.generator.device(), "'");
    }
    call.arguments.push_back(value.isDevice()      ? IValue(Device(kCPU))
                             : value.isGenerator() ? IValue()
                                                   : map_tensors(value, to_host));
  }
  if (op.hasTag(at::Tag::nondeterministic_seeded) && !call.generator.defined())
    call.generator = default_generators[device.index()];
  call.results = call.run();

  for (auto& [impl, tensor] : originals) {  // an `out=` may have been resized
    auto& host = hosts[tensor.unsafeGetTensorImpl()];
    if (tensor.is_cpu() || host.sizes() == tensor.sizes()) continue;
    if (host.storage().data() != tensor.storage().data())
      tensor.unsafeGetTensorImpl()->set_storage_keep_dtype(device_tensor(host, device).storage());
    tensor.unsafeGetTensorImpl()->set_sizes_and_strides(host.sizes(), host.strides());
  }
  for (auto& result : call.results)
    stack->push_back(map_tensors(result, [&](const Tensor& host) {
      auto given = originals.find(host.unsafeGetTensorImpl());
      if (given != originals.end()) return given->second;
      auto made = device_tensor(host, device);
      // It keeps its values, since the capture of a backward pass reads them.
      if (auto& storage = made.storage(); capture)
        capture->earlier_bytes[storage.unsafeGetStorageImpl()] = {storage, ""};
      return made;
    }));
  if (capture && !name.starts_with("empty")) capture->calls.push_back(std::move(call));
}

// For views and their kin, whose CPU kernels work on any device.
void rearrange(const OperatorHandle& op, torch::jit::Stack* stack) {
  op.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), stack);
}

void register_kernels() {
  // Composite operators that would reach for a kernel which only a GPU's build has.
  std::regex whole("aten::(_foreach_.*|convolution(_backward)?|copy_|_amp_.*|native_.*|_fft_.*)");
  std::regex neutral("aten::(set_|is_set_to|resize_)");
  auto& dispatcher = Dispatcher::singleton();
  auto add = [&](const OperatorName& name, KernelFunction kernel) {
    new RegistrationHandleRAII(dispatcher.registerImpl(name, key, kernel, {}, nullptr, "simulated"));
  };
  struct Silence : WarningHandler {  // about the collectives that are replaced
    void process(const Warning&) override {}
  } silence;
  WarningUtils::WarningHandlerGuard silenced(&silence);
  for (auto& name : dispatcher.getAllOpNames()) {
    auto op = dispatcher.findSchema(name);
    // Collectives go through gloo.
    if (op && name.name.starts_with("c10d::") && op->hasKernelForDispatchKey(DispatchKey::CPU))
      add(name, KernelFunction::makeFromBoxedFunction<launch>());
    if (!op || !name.name.starts_with("aten::") || op->hasKernelForDispatchKey(key) ||
        op->hasKernelForDispatchKey(DispatchKey::CompositeImplicitAutograd) ||
        !(op->hasKernelForDispatchKey(DispatchKey::CPU) || std::regex_match(name.name, whole)))
      continue;
    if (kind == kMPS && name.name == "aten::linalg_lu_solve") continue;  // torch brings its own
    bool is_view = std::ranges::any_of(op->schema().returns(), [](auto& result) {
      return result.alias_info() && !result.alias_info()->isWrite();
    });
    add(name, is_view || std::regex_match(name.name, neutral)
                  ? KernelFunction::makeFromBoxedFunction<rearrange>()
                  : KernelFunction::makeFromBoxedFunction<launch>());
  }
}

// Devices, streams and events. Every kernel has ended when its call returns.

using Clock = std::chrono::steady_clock;

struct Guard : impl::DeviceGuardImplInterface {
  DeviceType type() const override { return kind; }
  DeviceIndex deviceCount() const noexcept override { return kDevices; }
  Device getDevice() const override { return {kind, current}; }
  void setDevice(Device device) const override { uncheckedSetDevice(device); }
  void uncheckedSetDevice(Device device) const noexcept override {
    if (device.has_index()) current = device.index();
  }
  Device exchangeDevice(Device device) const override {
    Device earlier = getDevice();
    setDevice(device);
    return earlier;
  }
  Stream getStream(Device device) const override {
    return Stream(Stream::DEFAULT, device.has_index() ? device : getDevice());
  }
  Stream getDefaultStream(Device device) const override { return getStream(device); }
  Stream getNewStream(Device device, int) const override { return getStream(device); }
  Stream exchangeStream(Stream stream) const override { return stream; }
  void record(void** event, const Stream&, DeviceIndex, EventFlag) const override {
    *event = reinterpret_cast<void*>(Clock::now().time_since_epoch().count());
  }
  double elapsedTime(void* start, void* end, DeviceIndex) const override {
    Clock::duration passed(static_cast<char*>(end) - static_cast<char*>(start));
    return std::chrono::duration<double, std::milli>(passed).count();
  }
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  bool queryStream(const Stream&) const override { return true; }
  void synchronizeEvent(void*) const override { note_wait("event"); }
  void synchronizeStream(const Stream&) const override { note_wait("synchronize"); }
  void synchronizeDevice(DeviceIndex) const override { note_wait("synchronize"); }
};

template <typename Interface>
struct Hooks : Interface {
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  bool isPinnedPtr(const void*) const override { return false; }
  Allocator* getPinnedMemoryAllocator() const override { return GetCPUAllocator(); }
  Generator getNewGenerator(DeviceIndex index) const override {
    return at::make_generator<DeviceGenerator>(index < 0 ? current : index);
  }
};
struct Cuda : Hooks<at::CUDAHooksInterface> {
  bool hasCUDA() const override { return true; }
};
struct Mps : Hooks<at::MPSHooksInterface> {
  bool hasMPS() const override { return true; }
};
struct Xpu : Hooks<at::XPUHooksInterface> {
  bool hasXPU() const override { return true; }
};

struct DdpTimer : c10d::Timer {
  std::optional<int64_t> measureDifference(Event, Event) override { return 0; }
};

template <typename Own, typename Registry>
void become(DeviceType type, DispatchKey backend, Registry* registry, const char* name) {
  kind = type, key = backend;
  registry->Register(name, [](auto...) { return std::make_unique<Own>(); });
}

}  // namespace

extern "C" {

void install(const char* type) {
  std::string_view name = type;
  if (name == "cuda") become<Cuda>(kCUDA, DispatchKey::CUDA, at::CUDAHooksRegistry(), "CUDAHooks");
  if (name == "mps") become<Mps>(kMPS, DispatchKey::MPS, at::MPSHooksRegistry(), "MPSHooks");
  if (name == "xpu") become<Xpu>(kXPU, DispatchKey::XPU, at::XPUHooksRegistry(), "XPUHooks");
  impl::DeviceGuardImplRegistrar(kind, new Guard);
  SetAllocator(kind, &allocator);
  c10d::TimerRegistry()->Register(kind, [](Device) { return std::make_unique<DdpTimer>(); });
  register_kernels();
}

void set_default_generator(GeneratorImpl* generator) {
  default_generators[generator->device().index()] =
      Generator(intrusive_ptr<GeneratorImpl>::reclaim_copy(generator));
}

Graph* begin_capture() {
  shared.is_capturing = 1;
  capture = new Graph;
  for (auto& generator : default_generators)
    capture->earlier_states.push_back(generator.get_state());
  return capture;
}

void end_capture() {
  for (auto& [_, earlier] : capture->earlier_bytes)
    memcpy(const_cast<void*>(earlier.first.data()), earlier.second.data(), earlier.second.size());
  for (int i = 0; i < kDevices; i++) default_generators[i].set_state(capture->earlier_states[i]);
  capture->earlier_bytes.clear();
  capture = nullptr, shared.is_capturing = 0;
}

void replay(Graph* graph) {
  note_launches("graph");
  std::lock_guard lock(mutex);
  for (auto& call : graph->calls) {
    auto fresh = tensors_in(call.run()), recorded = tensors_in(call.results);
    for (size_t i = 0; i < fresh.size(); i++)
      if (auto &to = recorded[i].storage(), &from = fresh[i].storage(); to.data() != from.data())
        memcpy(to.mutable_data(), from.data(), to.nbytes());
  }
}

void delete_graph(Graph* graph) { delete graph; }
}
