echo '{"step": 1, "height": '$2'}' > $1/metrics.jsonl
sleep 2
echo '{"height": '$2'}' > $1/result.json
