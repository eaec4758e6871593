# A patch for Argo CD's ConfigMap, which gives ModelServings a health. See docs/gitops.md.
# Do not `kubectl apply` it: that can remove the ConfigMap's other keys.
apiVersion: v1
kind: ConfigMap
metadata:
  name: argocd-cm
data:
  resource.customizations.health.workload.serving.volcano.sh_ModelServing: |
    -- Argo CD opens no string or math library for a script from its ConfigMap.
    local spec, status = obj.spec or {}, obj.status or {}

    -- A condition of an earlier generation may have been left by another controller.
    local conditions = {}
    for _, condition in ipairs(status.conditions or {}) do
      if condition.observedGeneration == obj.metadata.generation then
        conditions[condition.type] = condition
      end
    end

    local function has(name, field, value)
      return conditions[name] ~= nil and conditions[name][field] == value
    end

    local function health(verdict, condition)
      local message = condition.reason or ""
      if condition.message ~= nil and condition.message ~= "" then
        message = message .. ": " .. condition.message
      end
      return {status = verdict, message = message}
    end

    -- This comes first, since a controller that cannot plan leaves status.observedGeneration behind.
    if has("Stalled", "status", "True") then
      return health("Degraded", conditions.Stalled)
    end
    if status.observedGeneration ~= obj.metadata.generation then
      return {status = "Progressing", message = "Waiting for the controller to see this spec"}
    end

    if conditions.Reconciling ~= nil then
      local state = conditions.Reconciling
      if state.reason == "Paused" or state.reason == "Stopped" then
        return health("Suspended", state)
      end
      return health(state.status == "False" and "Healthy" or "Progressing", state)
    end

    -- The rest is for controllers that write no Reconciling: our earlier releases, and upstream's.
    for _, name in ipairs({"SpecValid", "RolledOut"}) do
      if has(name, "status", "False") then
        return health("Degraded", conditions[name])
      end
    end
    if has("Ready", "reason", "Stopped") then
      return health("Suspended", conditions.Ready)
    end
    if has("Reconciled", "reason", "Paused") then
      return health("Suspended", conditions.Reconciled)
    end
    for _, name in ipairs({"RolledOut", "Ready", "Reconciled"}) do
      if conditions[name] ~= nil and conditions[name].status ~= "True" then
        return health("Progressing", conditions[name])
      end
    end

    -- Upstream leaves out a count that is zero.
    local wanted, existing = spec.replicas or 1, status.replicas or 0
    local available, updated = status.availableReplicas or 0, status.updatedReplicas or 0

    -- How many groups may stay outdated. The counts do not tell for a percentage or a role's partition.
    local held = ((spec.rolloutStrategy or {}).rollingUpdateConfiguration or {}).partition or 0
    if type(held) ~= "number" then
      held = wanted
    end
    for _, role in ipairs((spec.template or {}).roles or {}) do
      if (role.partition or 0) ~= 0 then
        held = wanted
      end
    end

    local done = existing == wanted and available == wanted and updated + held >= wanted
    return {
      status = done and "Healthy" or "Progressing",
      message = "Groups: " .. wanted .. " wanted, " .. existing .. " present, " .. available .. " available, "
        .. updated .. " updated",
    }
