-- wrk script. Arguments: a content type, then the files to post in turn.
local requests, turn = {}, 0

function init(args)
  for i = 2, #args do
    local file = assert(io.open(args[i], "rb"))
    local headers = { ["Content-Type"] = args[1], ["Authorization"] = wrk.headers["Authorization"] }
    requests[#requests + 1] = wrk.format("POST", nil, headers, file:read("*a"))
    file:close()
  end
end

function request()
  turn = turn % #requests + 1
  return requests[turn]
end

function done(summary, latency)
  local e = summary.errors
  io.write(string.format('{"per_second": %f, "p50_ms": %f, "errors": %d}\n',
    summary.requests / summary.duration * 1e6, latency:percentile(50) / 1000,
    e.connect + e.read + e.write + e.status + e.timeout))
end
