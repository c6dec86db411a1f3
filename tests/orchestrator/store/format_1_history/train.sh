out=$1 lr=$2 seed=$3
echo "training $lr $seed"
if [ $lr = 3 ] || { [ $lr$seed = 20 ] && [ ! -e $out/checkpoint ]; }; then touch $out/checkpoint; sleep 0.2; exit 1; fi
echo '{"step": 1, "loss": 9, "eval": {"reward": null}}' > $out/metrics.jsonl
echo '{"step": 2, "loss": '$lr', "eval": {"reward": 0.5}, "note": "text"}' >> $out/metrics.jsonl
echo $RANDOM > $out/weights
improved=$([ $lr = 2 ] && echo true || echo false)
echo '{"score": '$((lr * 10 + seed * 2))', "cost_usd": 0.25, "improved": '$improved'}' > $out/result.json
