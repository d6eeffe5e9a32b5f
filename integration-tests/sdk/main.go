// This program takes a guest through its life with firecracker-go-sdk, as an orchestrator would.
//
// The guest's console is on standard input and output, and progress goes to standard error. Once the guest
// has started, the program waits for SIGUSR1. It then resizes, pauses, saves, resumes and stops the
// guest. Last, it loads the snapshot into another VMM.
package main

import (
	"context"
	"flag"
	"log"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"syscall"
	"time"

	sdk "github.com/firecracker-microvm/firecracker-go-sdk"
	"github.com/firecracker-microvm/firecracker-go-sdk/client/models"
)

var (
	binary   = flag.String("binary", "firecracker", "the VMM")
	folder   = flag.String("folder", ".", "where the sockets, the log and the metrics go")
	kernel   = flag.String("kernel", "", "the guest's kernel")
	initrd   = flag.String("initrd", "", "its initial RAM disk")
	bootArgs = flag.String("boot-args", "", "its command line")
	root     = flag.String("root", "", "its root disk")
	tap      = flag.String("tap", "", "its tap device")
	graceful = flag.Bool("graceful", false, "stop it with Ctrl-Alt-Del, and not with a signal")
)

func must(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func configure() sdk.Config {
	config := sdk.Config{
		VMID:            "job",
		SocketPath:      filepath.Join(*folder, "api.sock"),
		LogFifo:         filepath.Join(*folder, "log.fifo"),
		LogLevel:        "Info",
		FifoLogWriter:   os.Stderr,
		MetricsPath:     filepath.Join(*folder, "metrics.json"),
		KernelImagePath: *kernel,
		InitrdPath:      *initrd,
		KernelArgs:      *bootArgs,
		VsockDevices:    []sdk.VsockDevice{{ID: "vsock", CID: 3, Path: filepath.Join(*folder, "vsock.sock")}},
		MachineCfg: models.MachineConfiguration{
			VcpuCount:  sdk.Int64(1),
			MemSizeMib: sdk.Int64(1024),
			Smt:        sdk.Bool(false),
		},
	}
	if *root != "" {
		config.Drives = sdk.NewDrivesBuilder(*root).Build()
	}
	if *tap != "" {
		config.NetworkInterfaces = sdk.NetworkInterfaces{{
			StaticConfiguration: &sdk.StaticNetworkConfiguration{HostDevName: *tap},
		}}
	}
	return config
}

func start(ctx context.Context, config sdk.Config, options ...sdk.Opt) *sdk.Machine {
	command := sdk.VMCommandBuilder{}.WithBin(*binary).WithSocketPath(config.SocketPath).
		AddArgs("--id", config.VMID).WithStdin(os.Stdin).WithStdout(os.Stdout).WithStderr(os.Stderr).Build(ctx)
	command.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	machine, err := sdk.NewMachine(ctx, config, append(options, sdk.WithProcessRunner(command))...)
	must(err)
	must(machine.Start(ctx))
	return machine
}

func resize(ctx context.Context, machine *sdk.Machine, balloonMib int64) {
	must(machine.UpdateBalloon(ctx, balloonMib))
	for {
		statistics, err := machine.GetBalloonStats(ctx)
		must(err)
		if *statistics.ActualMib == balloonMib {
			log.Print("sdk: resized")
			return
		}
		time.Sleep(100 * time.Millisecond)
	}
}

func logState(ctx context.Context, machine *sdk.Machine) {
	info, err := machine.DescribeInstanceInfo(ctx)
	must(err)
	log.Print("sdk: ", *info.State)
}

func main() {
	flag.Parse()
	proceed := make(chan os.Signal, 1)
	signal.Notify(proceed, syscall.SIGUSR1)

	ctx, config := context.Background(), configure()
	machine := start(ctx, config)
	pid, err := machine.PID()
	must(err)
	log.Print("sdk: started process ", pid)

	<-proceed
	resize(ctx, machine, 64)
	must(machine.PauseVM(ctx))
	logState(ctx, machine)
	memory, state := filepath.Join(*folder, "memory"), filepath.Join(*folder, "state")
	must(machine.CreateSnapshot(ctx, memory, state))
	// The guest goes on writing to its disk, and the clone needs that as it is now.
	if *root != "" {
		must(exec.Command("cp", *root, *root+".saved").Run())
	}
	must(machine.ResumeVM(ctx))
	logState(ctx, machine)
	if *graceful {
		must(machine.Shutdown(ctx))
	} else {
		must(machine.StopVMM())
	}
	log.Print("sdk: ended with ", machine.Wait(ctx))

	if *root != "" {
		must(os.Rename(*root+".saved", *root))
	}
	config = sdk.Config{VMID: "clone", SocketPath: filepath.Join(*folder, "clone.sock"), DisableValidation: true}
	clone := start(ctx, config, sdk.WithSnapshot(memory, state))
	must(clone.ResumeVM(ctx))
	resize(ctx, clone, 0)
	must(clone.StopVMM())
	log.Print("sdk: clone ended with ", clone.Wait(ctx))
}
