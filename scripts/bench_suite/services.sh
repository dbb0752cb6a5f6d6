# The gateway and the service. Sourced by scripts/bench.

# The provider stamps each event with the time, and the client prints how old it is on arrival.
gateway() {
  coproc perl -MIO::Socket::INET -MSocket=IPPROTO_TCP,TCP_NODELAY -MTime::HiRes=time,sleep -e '
    $| = 1; $server = IO::Socket::INET->new(Listen => 1, LocalAddr => "127.0.0.1"); print $server->sockport, "\n";
    while ($client = $server->accept) {
      setsockopt $client, IPPROTO_TCP, TCP_NODELAY, 1;
      $line = <$client>; 1 while <$client> =~ /\S/; print $client "HTTP/1.1 200 OK\r\n\r\n";
      if ($line =~ /endless/) { print $client "x" x 2**20 for 1 .. 2048 } else {
        for (1 .. 1000) { sleep 0.002; printf $client qq(data: {"type":"content_block_delta","at":%.6f}\n\n), time }
      }
      close $client;
    }'
  local port ask='curl -sN -X POST -H "x-api-key: $ANTHROPIC_API_KEY" $ANTHROPIC_BASE_URL/v1/messages'
  read -r port <&"${COPROC[0]}"
  local age='perl -MTime::HiRes=time -ne "/(\d+\.\d+)/ and printf qq(%d\n), 1e6 * (time - \$1)"'
  local clean=(env -i PATH="$PATH" HOME="$work/home" STOCKADE_HOME="$STOCKADE_HOME" ANTHROPIC_API_KEY=dummy-key-for-the-benchmark
    ANTHROPIC_BASE_URL="http://127.0.0.1:$port" "$stockade" run -q --harness claude)
  for _ in 1 2 3 4 5; do
    for switch in off on; do
      "${clean[@]}" --gateway $switch -- sh -c "$ask | $age" >>"$work/ages.$switch"
    done
  done
  echo "The age of a streamed event on arrival, 5,000 events"
  for switch in off on; do
    echo "  gateway $switch: median $(median "$work/ages.$switch") us, 99th percentile $(sort -n "$work/ages.$switch" | sed -n 4950p) us"
  done
  command time -f "A response that is one line of 2 GiB: %M KiB at the peak, %e s" "${clean[@]}" -- sh -c "$ask?endless >/dev/null"
  kill "$COPROC_PID"
}

service() {
  env -i PATH="$(dirname "$stockade"):/usr/bin:/bin" HOME="$work/home" STOCKADE_HOME="$STOCKADE_HOME" PYTHONPATH="$project/python" \
    python3 -B "$project/scripts/bench_service.py"
}
