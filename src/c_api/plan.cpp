// Plans and attention calls.
#include "latentkv/attention/plan.hpp"

#include <cstddef>
#include <string>

#include "backend.hpp"
#include "boundary.hpp"
#include "calls.hpp"
#include "views.hpp"

using namespace latentkv;
using namespace latentkv::c_api;

struct latentkv_plan {
  BackendPtr backend;  ///< Outlives the plan, whichever handle is destroyed first.
  Plan plan;
  std::string kernel_name;
};

latentkv_status latentkv_plan_create(const latentkv_backend* backend, const latentkv_shape* shape,
                                     const latentkv_plan_options* options, latentkv_plan** plan) {
  return guarded(__func__, [&]() -> Status {
    LATENTKV_TRY(check_not_null("backend", backend));
    LATENTKV_ASSIGN(const AttentionShape problem, to_shape(shape));
    LATENTKV_ASSIGN(const PlanOptions choices, to_plan_options(options));
    LATENTKV_TRY(check_not_null("plan", plan));
    LATENTKV_ASSIGN(const Plan made, Plan::create(backend->backend, problem, choices));
    *plan = new latentkv_plan{backend->backend, made, std::string(made.kernel_name())};
    return {};
  });
}

void latentkv_plan_destroy(latentkv_plan* plan) {
  delete plan;
}

latentkv_status latentkv_plan_get_info(const latentkv_plan* plan, latentkv_plan_info* info) {
  return guarded(__func__, [&]() -> Status {
    LATENTKV_TRY(check_not_null("plan", plan));
    LATENTKV_TRY(check_struct("info", info));
    fill_struct(info, {.kernel_name = plan->kernel_name.c_str(),
                       .workspace_bytes = plan->plan.workspace_bytes(),
                       .num_phases = plan->plan.num_phases(),
                       .max_workers = plan->plan.options().max_workers});
    return {};
  });
}

latentkv_status latentkv_plan_attend(const latentkv_plan* plan, const latentkv_cache_view* cache,
                                     const latentkv_attention_args* args, void* workspace,
                                     size_t workspace_bytes, void* stream) {
  return guarded(__func__, [&]() -> Status {
    LATENTKV_TRY(check_not_null("plan", plan));
    LATENTKV_ASSIGN(const Call call, to_call(plan->plan.shape(), plan->plan.options(), cache, args,
                                             indices_of(*plan->backend)));
    LATENTKV_ASSIGN(const auto scratch, to_bytes("workspace", workspace, workspace_bytes));
    return plan->plan.attend(call.cache, call.args, scratch, {stream});
  });
}

latentkv_status latentkv_plan_run_phase(const latentkv_plan* plan, int32_t phase, int32_t worker,
                                        int32_t workers, const latentkv_cache_view* cache,
                                        const latentkv_attention_args* args, void* workspace,
                                        size_t workspace_bytes) {
  return guarded(__func__, [&]() -> Status {
    LATENTKV_TRY(check_not_null("plan", plan));
    LATENTKV_ASSIGN(const Call call, to_call(plan->plan.shape(), plan->plan.options(), cache, args,
                                             indices_of(*plan->backend)));
    LATENTKV_ASSIGN(const auto scratch, to_bytes("workspace", workspace, workspace_bytes));
    return plan->plan.run_phase(phase, worker, workers, call.cache, call.args, scratch);
  });
}

latentkv_status latentkv_plan_validate(const latentkv_plan* plan, const latentkv_cache_view* cache,
                                       const latentkv_attention_args* args) {
  return guarded(__func__, [&]() -> Status {
    LATENTKV_TRY(check_not_null("plan", plan));
    LATENTKV_ASSIGN(const Call call, to_call(plan->plan.shape(), plan->plan.options(), cache, args,
                                             Indices::on_host));
    return plan->plan.validate(call.cache, call.args);
  });
}
