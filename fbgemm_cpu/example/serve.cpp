// Serves a model that Python saved, without PyTorch: serve model.fbg request.txt
//
// Each line of the request has a name and its numbers. A line that names an output has the scores
// that Python gave, which this program must give too.
#include <fbgemm_cpu/error.h>
#include <fbgemm_cpu/serve.h>

#include <cmath>
#include <fstream>
#include <iostream>
#include <iterator>
#include <list>
#include <map>
#include <variant>
#include <vector>

using namespace fbgemm_cpu;
using Numbers = std::variant<std::vector<float>, std::vector<int64_t>>;

std::map<std::string, std::string> read_lines(const char* path) {
  std::ifstream file(path);
  require(file.good(), "could not open ", path);
  std::map<std::string, std::string> lines;
  for (std::string name; file >> name;) std::getline(file, lines[name]);
  return lines;
}

template <class T>
std::vector<T> parse(const std::string& line) {
  std::istringstream text(line);
  std::vector<T> numbers(std::istream_iterator<T>(text), {});
  require(text.eof(), "the request has a word that is no number of the right type");
  return numbers;
}

int main(int count, char** arguments) try {
  require(count == 3, "usage: serve MODEL REQUEST");
  const Model model(arguments[1]);
  auto lines = read_lines(arguments[2]);

  std::list<Numbers> arrays;
  std::vector<Input> inputs;
  for (const Port& port : model.inputs()) {
    require(lines.contains(port.name), "the request lacks ", port.name);
    const std::string& line = lines[port.name];
    arrays.push_back(port.is_integer ? Numbers(parse<int64_t>(line)) : parse<float>(line));
    inputs.push_back(std::visit([](auto& array) { return Input(array); }, arrays.back()));
  }
  const int64_t items = model.batch_size(inputs);
  std::list<Numbers> results;
  std::vector<Output> outputs;
  for (const Port& port : model.outputs()) {
    const size_t size = items * port.width;
    results.push_back(port.is_integer ? Numbers(std::vector<int64_t>(size))
                                      : std::vector<float>(size));
    outputs.push_back(std::visit([](auto& array) { return Output(array); }, results.back()));
  }

  model.run(inputs, outputs);

  for (const Port& port : model.outputs()) {
    const auto as_doubles = [](auto& array) {
      return std::vector<double>(array.begin(), array.end());
    };
    const auto scores = std::visit(as_doubles, results.front());
    const auto wanted = parse<double>(lines[port.name]);
    results.pop_front();
    std::cout << port.name << " for " << items << " items:";
    for (size_t i = 0; i < scores.size() && i < 5; ++i) std::cout << " " << scores[i];
    std::cout << "\n";
    if (wanted.empty()) continue;
    require(wanted.size() == scores.size(), "the request has ", wanted.size(), " scores");
    double largest = 0;
    for (size_t i = 0; i < scores.size(); ++i) {
      const double difference = std::abs(scores[i] - wanted[i]);
      // Another processor rounds FP32 sums differently, which can move an input by one int8 code.
      require(difference < 0.02, "score ", i, " is ", scores[i], ", but Python's is ", wanted[i]);
      largest = std::max(largest, difference);
    }
    std::cout << "largest difference from Python's: " << largest << "\n";
  }
} catch (const Error& error) {
  std::cerr << "error: " << error.what() << "\n";
  return 1;
}
