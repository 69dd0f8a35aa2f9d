// Reads a plan. Its words may come from anywhere, so each is checked before a kernel trusts it.
#include "serve/plan.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "embedding/layout.h"
#include "fbgemm_cpu/error.h"

namespace fbgemm_cpu::serve {
namespace {

// No product of two such sizes overflows.
constexpr int64_t kMostWidth = 1 << 26;

void expect(bool holds, const char* what) { require(holds, "the plan is damaged: ", what); }

template <class T>
std::span<const T> array_in(Bytes part) {
  expect(reinterpret_cast<uintptr_t>(part.data()) % sizeof(T) == 0, "a part is not aligned");
  return {reinterpret_cast<const T*>(part.data()), part.size() / sizeof(T)};
}

int64_t sharing_of(const Step& mix) {
  const int64_t depth = mix.depth, groups = mix.a.size() / depth;
  int64_t run = groups;
  for (int64_t group = 0, i = 0; group < groups; ++group) {
    for (int64_t k = 0; k < depth; ++k, ++i) {
      if (mix.b[i] < 0 || mix.b[i] != mix.b[i - k] + k) return 0;
      if (group > 0 && mix.a[i] != mix.a[i - depth]) run = std::gcd(run, group);
    }
  }
  return run < Step::kFewestSharing ? 0 : run;
}

class PlanReader {
 public:
  PlanReader(std::span<const Bytes> parts, Plan& plan)
      : parts_(parts), words_(array_in<int64_t>(parts[kPlanPart])), plan_(plan) {}

  void read_all() {
    plan_.constants = array_in<float>(parts_[kConstantsPart]);
    plan_.float_width = size(0);
    plan_.integer_width = size(0);
    plan_.integer_constants = list();
    read_each(plan_.inputs, &PlanReader::port);
    read_each(plan_.outputs, &PlanReader::port);
    expect(std::ranges::any_of(plan_.inputs, &Port::width), "no input tells the batch size");
    read_each(plan_.bags, &PlanReader::bags);
    read_each(plan_.tables, &PlanReader::table);
    read_each(plan_.lookups, &PlanReader::lookup);
    read_each(plan_.layers, &PlanReader::layer);
    read_each(plan_.steps, &PlanReader::step);
    expect(words_.empty(), "it goes on after its last step");
  }

 private:
  int64_t number(int64_t least, int64_t end) {
    expect(!words_.empty(), "it ends too soon");
    const int64_t word = words_.front();
    words_ = words_.subspan(1);
    expect(word >= least && word < end, "a number is out of range");
    return word;
  }

  int64_t size(int64_t least = 1) { return number(least, kMostWidth); }
  bool flag() { return number(0, 2); }

  // Tables and layers take their parts in turn. Returns the first.
  int64_t take_parts(int64_t count) {
    expect(next_part_ + count <= std::ssize(parts_), "it lacks a part");
    return std::exchange(next_part_, next_part_ + count);
  }

  template <class Enum>
  Enum choice() {
    return static_cast<Enum>(number(0, static_cast<int64_t>(Enum::end)));
  }

  Places list() {
    const int64_t count = number(0, std::min<int64_t>(words_.size(), kMostWidth));
    const Places entries = words_.first(count);
    words_ = words_.subspan(count);
    return entries;
  }

  std::string text() {
    const Places bytes = list();
    return {bytes.begin(), bytes.end()};
  }

  template <class T>
  void read_each(std::vector<T>& entries, T (PlanReader::*read)()) {
    for (int64_t count = size(0); count > 0; --count) entries.push_back((this->*read)());
  }

  void check_range(int64_t place, int64_t length, bool is_integer = false) const {
    const int64_t constants = is_integer ? plan_.integer_constants.size() : plan_.constants.size();
    const int64_t room = place < 0    ? constants - ~place
                         : is_integer ? plan_.integer_width - place
                                      : plan_.float_width - place;
    expect(length >= 0 && length <= room, "a step leaves its row");
  }

  void check_places(Places places, int64_t count, int64_t length, bool is_integer = false) const {
    expect(std::ssize(places) == count, "a step has too few or too many operands");
    for (const int64_t place : places) check_range(place, length, is_integer);
  }

  Port port() { return {text(), flag(), size(0), flag()}; }

  Bags bags() {
    const int64_t inputs = plan_.inputs.size();
    const Bags read = {number(0, inputs),    number(0, inputs), number(-1, inputs),
                       choice<Bags::Form>(), size(0),           size()};
    const Port& bounds = plan_.inputs[read.bounds];
    expect(plan_.inputs[read.ids].is_integer && bounds.is_integer &&
               (read.weights < 0 || !plan_.inputs[read.weights].is_integer) &&
               read.first + read.features <= bounds.width &&
               bounds.extra == (read.form == Bags::Form::offsets),
           "bags do not suit their inputs");
    return read;
  }

  Table table() {
    const bool is_keyed = flag();
    Table read = {text(), size(0), take_parts(is_keyed ? 4 : 2)};
    const std::span<const Bytes> own = parts_.subspan(read.part);
    read.feature = {.table = std::ssize(plan_.tables),
                    .offset = 0,
                    .rows = number(0, INT64_MAX),
                    .dim = size(),
                    .stride = number(1, 8 * kMostWidth),
                    .format = static_cast<RowFormat>(size(0)),
                    .exponent_bits = size(0),
                    .exponent_bias = number(-kMostWidth, kMostWidth),
                    .scale_bias_bytes = size(0),
                    .scale_bias_last = flag()};
    check_layout({&read.feature, 1}, own[0].size());
    read.rows = own[0].data();
    expect(array_in<int64_t>(own[1]).size_bytes() == sizeof(Progress), "a table lacks its counts");
    read.progress = reinterpret_cast<Progress*>(const_cast<uint8_t*>(own[1].data()));
    if (is_keyed) {
      // Deltas change how many there are, so only the parts' sizes tell.
      const auto items = [&](Bytes part, size_t bytes) {
        expect(reinterpret_cast<uintptr_t>(part.data()) % 64 == 0 && !part.empty() &&
                   part.size() % bytes == 0,
               "a row map has the wrong size");
        return part;
      };
      read.keyed =
          std::make_unique<KeyedRows>(read.progress->counts, items(own[2], RowMap::kBucketBytes),
                                      items(own[3], sizeof(RowMap::Header)),
                                      items(own[0], read.feature.stride), read.feature.stride);
    }
    return read;
  }

  Lookup lookup() {
    const Lookup read = {number(0, plan_.tables.size()),
                         size(0),
                         number(-1, plan_.bags.size()),
                         size(0),
                         size(),
                         choice<Lookup::Combine>(),
                         choice<Lookup::OnStray>(),
                         flag(),
                         flag(),
                         number(-1, INT64_MAX),
                         list(),
                         list(),
                         list()};
    const int64_t dim = plan_.tables[read.table].feature.dim, ids = read.ids.size();
    check_range(read.out, read.count * dim);
    check_places(read.ids, read.bags < 0 ? ids : 0, 1, true);
    check_places(read.weights, read.bags >= 0 ? read.weights.size() : read.is_weighted * ids, 1);
    expect(read.changes.size() % 2 == 0, "a change of ids lacks its operand");
    const bool is_pooled = read.combine != Lookup::Combine::none;
    expect(read.bags < 0 ? is_pooled && ids % read.count == 0
                         : read.feature < plan_.bags[read.bags].features &&
                               (!read.is_weighted || !read.weights.empty() ||
                                plan_.bags[read.bags].weights >= 0) &&
                               (!is_pooled || read.count == 1),
           "a lookup does not suit its ids");
    plan_.nanoseconds_per_id = std::max(plan_.nanoseconds_per_id, 2 + dim / 32.0);
    plan_.nanoseconds_per_item += (ids + read.count) * (2 + dim / 32.0);
    return read;
  }

  Layer layer() {
    Layer read = {take_parts(1), size(), size(), choice<Layer::Arithmetic>(), flag(), flag()};
    const int64_t bias = number(-kMostWidth, 0);
    check_range(bias, read.outputs);
    read.bias = plan_.constants.subspan(~bias, read.outputs);
    Bytes bytes = parts_[read.part];
    const size_t factor_bytes = read.is_balanced * read.inputs * sizeof(float);
    expect(bytes.size() >= factor_bytes && bytes.size() % 4 == 0, "weights have the wrong size");
    read.factors = array_in<float>(bytes.last(factor_bytes));
    bytes = bytes.first(bytes.size() - factor_bytes);
    plan_.weight_bytes += bytes.size();
    if (read.arithmetic == Layer::Arithmetic::fp32) {
      expect(std::ssize(bytes) == divide_up(read.outputs, 16) * read.inputs * 64,
             "FP32 weights have the wrong size");
      read.panels = bytes.data();
    } else {
      const WeightShape shape = read.packed.emplace(PackedWeights::view(bytes)).shape();
      expect(shape.inputs == read.inputs && shape.outputs == read.outputs,
             "weights have the wrong shape");
      read.packed->measure_headroom();
    }
    return read;
  }

  Step step() {
    Step read = {choice<Kind>(), size(0), size(0), size(0), size(0), list(), list(), list()};
    const int64_t results = check_operands(read);
    const bool gives_integers = read.kind == Kind::integer || read.kind == Kind::to_integers ||
                                read.kind == Kind::ids || (read.kind == Kind::pick && read.op) ||
                                (read.kind == Kind::load && plan_.inputs[read.op].is_integer);
    check_range(read.out, results, gives_integers);
    if (read.kind == Kind::mix) read.sharing = sharing_of(read);
    plan_.nanoseconds_per_item += results / 20.0 + read.a.size() * (1 + read.length / 50.0);
    return read;
  }

  // Returns the number of results in the item's row.
  int64_t check_operands(const Step& step) {
    const int64_t count = step.a.size(), length = step.length;
    const auto check_op = [&](auto end) { expect(step.op < int64_t(end), "an unknown operation"); };
    switch (step.kind) {
      case Kind::load:
        check_op(plan_.inputs.size());
        expect(length > 0 && plan_.inputs[step.op].width % length == 0, "an input is cut unevenly");
        return plan_.inputs[step.op].width;
      case Kind::store: {
        check_op(plan_.outputs.size());
        const Port& port = plan_.outputs[step.op];
        expect(check_runs(step, port.is_integer) == port.width, "an output has the wrong width");
        return 0;
      }
      case Kind::copy:
        return check_runs(step, false);
      case Kind::map: {
        check_op(Map::end);
        const Places lists[] = {step.a, step.b, step.c};
        for (int i = 0; i < operands_of(Map(step.op)); ++i) {
          check_places(lists[i], count, step.depth >> i & 1 ? 1 : length);
        }
        return count * length;
      }
      case Kind::reduce:
        check_op(Map::subtract);
        check_places(step.a, count, length);
        return count;
      case Kind::mix:
        check_places(step.b, count, 1);
        [[fallthrough]];
      case Kind::fold:
        check_op(Map::subtract);
        expect(step.depth > 0 && count % step.depth == 0, "a fold has uneven groups");
        check_places(step.a, count, length);
        return count / step.depth * length;
      case Kind::dots:
        for (const Places places : {step.a, step.b}) {
          check_places(places, count, length);
          expect(count > 0 && std::ranges::min(places) >= 0, "a dot product reads a constant");
        }
        return count;
      case Kind::normalize:
        check_places(step.b, 1, 1);
        [[fallthrough]];
      case Kind::softmax:
        check_places(step.a, count, length);
        return count * length;
      case Kind::linear: {
        check_op(plan_.layers.size());
        const Layer& layer = plan_.layers[step.op];
        expect(count == 1 && step.a[0] >= 0 && length > 0 && step.depth >= layer.inputs,
               "a layer does not suit its input");
        check_range(step.a[0], (length - 1) * step.depth + layer.inputs);
        const double per_nanosecond = layer.arithmetic == Layer::Arithmetic::dynamic ? 400 : 100;
        plan_.nanoseconds_per_item += length / per_nanosecond * layer.inputs * layer.outputs;
        return length * layer.outputs;
      }
      case Kind::lookup:
        check_op(std::ssize(plan_.lookups) - length + 1);
        return 0;
      case Kind::integer:
        check_op(Arithmetic::end);
        for (const Places places : {step.a, step.b, step.c}) check_places(places, count, 1, true);
        return count;
      case Kind::ids:
        check_op(plan_.bags.size());
        expect(step.depth < plan_.bags[step.op].features, "a step reads no feature");
        return length;
      case Kind::order:
        expect(step.depth <= length, "a step orders more values than it has");
        check_places(step.a, count, length);
        return count * 2 * step.depth;
      case Kind::pick:
        check_places(step.a, std::ssize(step.b) * length, 1, step.op);
        check_places(step.b, step.b.size(), 1, true);
        return step.b.size();
      default:
        check_places(step.a, count, 1, step.kind == Kind::to_floats);
        return count;
    }
  }

  int64_t check_runs(const Step& step, bool is_integer) const {
    expect(step.a.size() == step.b.size(), "a copy has too few or too many lengths");
    int64_t total = 0;
    for (size_t i = 0; i < step.a.size(); total += step.b[i++]) {
      check_range(step.a[i], step.b[i], is_integer);
    }
    return total;
  }

  const std::span<const Bytes> parts_;
  std::span<const int64_t> words_;
  Plan& plan_;
  int64_t next_part_ = kFixedParts;
};

}  // namespace

Plan::Plan(std::span<const Bytes> parts) {
  expect(parts.size() >= kFixedParts, "it lacks a part");
  PlanReader(parts, *this).read_all();
}

}  // namespace fbgemm_cpu::serve
