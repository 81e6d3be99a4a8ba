-- A scope is any mix of a `tenant`, a `queue` and a `task`.
return function(scope, lane)
  return lane
    and (scope.tenant or lane.tenant) == lane.tenant
    and (scope.queue or lane.queue) == lane.queue
    and (scope.task or lane.task) == lane.task
end
