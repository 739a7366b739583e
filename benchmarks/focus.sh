#!/bin/sh
# The focus tables of docs/benchmarks.md. Usage: focus.sh PHOTOGRAPHS RESULTS [PART...]
# EVALUATE_OPTIONS overrides every run's options, for example "--scenes 4 --split validation".
set -eu
photographs=$1
results=$2
shift 2
PATH=$PWD/.venv/bin:$PATH
run_evaluation() {
    name=$1
    shift
    pdaf-offline evaluate --out "$results/$name" "$@" ${EVALUATE_OPTIONS:-}
}
list_options() {
    option=$1
    shift
    printf -- "--$option %s " "$@"
}
no_tolerance=$results/no-tolerance.onnx

for part in ${*:-main timing motion faults behaviour modules paper}; do
    case $part in
    main)
        run_evaluation live --photographs "$photographs" --starts 1 \
            $(list_options controller actor kalman libcamera libcamera-stock paper linear contrast)
        run_evaluation live-imx708 --module imx708 --scenes 200 --starts 1 \
            $(list_options controller actor libcamera libcamera-stock)
        ;;
    timing)
        for module in imx708 imx519 imx258 chan2019; do
            run_evaluation "timing-$module" --protocol timing --module $module --scenes 50 \
                --starts 1 --controller actor
        done
        ;;
    motion)
        for module in chan2019 imx708; do
            options="--protocol motion --module $module"
            run_evaluation "follow-$module" $options --scenes 30 \
                $(list_options scenario walk-in hand-held) \
                $(list_options controller actor kalman libcamera)
            run_evaluation "hold-$module" $options --scenes 30 --controller actor \
                $(list_options scenario shake flicker occluder)
            run_evaluation "motion-$module" $options --scenes 10 --controller actor \
                $(list_options scenario walk-out crossing pan passer-by exposure drift \
                    horizontal-texture)
        done
        ;;
    faults)
        for module in chan2019 imx708; do
            run_evaluation "faults-$module" --protocol faults --module $module --scenes 20 \
                --controller actor
        done
        ;;
    behaviour)
        options=$(list_options controller actor libcamera)
        run_evaluation behaviour --protocol blank --protocol change --scenes 60 $options
        run_evaluation still --protocol still --scenes 12 $options
        ;;
    modules)
        options="--scenes 100 --starts 1 $(list_options controller actor libcamera)"
        for module in benchmarks/weak-signal.toml imx258 imx519 dual-pixel; do
            run_evaluation "$(basename $module .toml)" --module $module $options
        done
        run_evaluation uncalibrated --uncalibrated $options
        ;;
    paper)
        run_evaluation paper --protocol paper --controller paper --controller bayes
        run_evaluation af-net --protocol af-net --scenes 100 \
            $(list_options controller actor paper bayes linear)
        ;;
    reward)
        mkdir -p "$results"
        [ -e "$no_tolerance" ] ||
            pdaf-offline train --controller paper --reward no-tolerance --out "$no_tolerance"
        run_evaluation reward --protocol paper --protocol live --controller paper \
            --controller "paper=$no_tolerance"
        ;;
    *)
        echo "focus.sh: there is no part '$part'" >&2
        exit 2
        ;;
    esac
done
