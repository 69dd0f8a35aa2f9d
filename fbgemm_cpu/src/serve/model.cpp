#include <algorithm>

#include "embedding/table_lock.h"
#include "fbgemm_cpu/error.h"
#include "serve/request.h"

namespace fbgemm_cpu {

struct Model::State {
  explicit State(const std::string& path)
      : file(std::in_place, path), parts(file->parts), plan(verified_plan()) {
    // Only the tables' rows can wait until they are read.
    std::vector<bool> has_rows(parts.size());
    for (const serve::Table& table : plan.tables) has_rows[table.part] = true;
    for (size_t i = 0; i < parts.size(); ++i) {
      if (!has_rows[i]) file->verify(parts[i]);
    }
  }

  explicit State(std::span<const serve::Bytes> given)
      : parts(given.begin(), given.end()), plan(parts) {}

  serve::Plan verified_plan() const {
    for (size_t i = 0; i < serve::kFixedParts && i < parts.size(); ++i) file->verify(parts[i]);
    return serve::Plan(parts);
  }

  const std::optional<serve::MappedFile> file;
  const std::vector<serve::Bytes> parts;
  serve::Plan plan;
  // Keeps a delta out of a file that is being written, while requests go on.
  std::mutex changing;
};

Model::Model(const std::string& path) : state_(std::make_unique<State>(path)) {}
Model::Model(std::span<const serve::Bytes> parts) : state_(std::make_unique<State>(parts)) {}
Model::Model(Model&&) noexcept = default;
Model::~Model() = default;

std::span<const Port> Model::inputs() const { return state_->plan.inputs; }
std::span<const Port> Model::outputs() const { return state_->plan.outputs; }

std::string_view Model::description() const {
  const serve::Bytes text = state_->parts[serve::kDescriptionPart];
  return {reinterpret_cast<const char*>(text.data()), text.size()};
}

int64_t Model::batch_size(std::span<const Input> given) const {
  const std::span<const Port> ports = inputs();
  require(given.size() == ports.size(), "the model takes ", ports.size(), " inputs, not ",
          given.size());
  const auto first = std::ranges::find_if(ports, &Port::width);
  const int64_t items =
      std::max<int64_t>(given[first - ports.begin()].size - first->extra, 0) / first->width;
  for (size_t i = 0; i < ports.size(); ++i) {
    const Port& port = ports[i];
    const int64_t size = given[i].size;
    require(port.is_integer == (given[i].type != ValueType::fp32), port.name.c_str(), " must hold ",
            port.is_integer ? "integers" : "FP32 numbers");
    require(port.width ? size == static_cast<__int128>(items) * port.width + port.extra : size >= 0,
            port.name.c_str(), " has ", size, " elements, but needs ", port.width, " for each item",
            port.extra ? " and one more" : "", ", and ", first->name.c_str(), " has ", items,
            " items");
  }
  return items;
}

Repairs Model::run(std::span<const Input> given, std::span<const Output> results,
                   std::span<double> seconds) const {
  const int64_t items = batch_size(given);
  const std::span<const Port> ports = outputs();
  require(results.size() == ports.size(), "the model gives ", ports.size(), " outputs, not ",
          results.size());
  for (size_t i = 0; i < ports.size(); ++i) {
    const Port& port = ports[i];
    require(results[i].type == (port.is_integer ? ValueType::int64 : ValueType::fp32),
            port.name.c_str(), " must hold ", port.is_integer ? "int64" : "FP32", " numbers");
    require(results[i].size == static_cast<__int128>(items) * port.width, port.name.c_str(),
            " has ", results[i].size, " elements, but needs ", port.width, " for each of ", items,
            " items");
  }
  const serve::Plan& plan = state_->plan;
  require(seconds.empty() || seconds.size() == plan.steps.size(), "seconds has ", seconds.size(),
          " entries, but the model has ", plan.steps.size(), " steps");
  const auto& file = state_->file;
  serve::Request request = {
      plan, file && !file->is_verified() ? &*file : nullptr, given, results, items, seconds};
  const TableLock lock(state_.get(), TableLock::reader);
  run_request(request);
  return std::move(request.repairs);
}

bool Model::has_tables_of(std::string_view module) const {
  return std::ranges::count(state_->plan.tables, module, &serve::Table::module) > 0;
}

void Model::apply(std::string_view module, const Delta& delta) {
  require(has_tables_of(module), "the model has no tables of a module named '", module, "'");
  const std::lock_guard changing(state_->changing);
  std::vector<serve::TableUpdate> updates;
  for (serve::Table& table : state_->plan.tables) {
    if (table.module != module) continue;
    updates.emplace_back(table, delta);
    if (!state_->file) continue;
    // What is about to change could not be checked afterwards.
    const serve::Bytes rows = state_->parts[table.part];
    const int64_t stride = table.feature.stride;
    if (table.keyed) state_->file->verify(rows);
    for (const int64_t id : delta.tables[table.number].ids) {
      if (!table.keyed) state_->file->verify(rows.subspan(id * stride, stride));
    }
  }
  const TableLock lock(state_.get(), TableLock::writer);
  for (const serve::TableUpdate& update : updates) update.write();
}

void Model::verify() const {
  const std::lock_guard changing(state_->changing);
  if (state_->file) state_->file->verify_all();
}

void Model::save(const std::string& path) const {
  verify();
  const std::lock_guard changing(state_->changing);
  std::vector<serve::Bytes> parts = state_->parts;
  for (const serve::Table& table : state_->plan.tables) {
    if (!table.keyed) continue;
    parts[table.part] = table.keyed->rows.used;
    parts[table.part + 2] = table.keyed->index.used;
    parts[table.part + 3] = table.keyed->headers.used;
  }
  serve::write_file(path, parts);
}

}  // namespace fbgemm_cpu
