// Command reboot lets at most two nodes reboot at once. Each node's agent is a process that is killed by the
// reboot, and that finds its slot again afterwards. The part to copy is mayReboot.
package main

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"time"

	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/tools/clientcmd"

	"github.com/leaselock/leaselock"
	"github.com/leaselock/leaselock/internal/testing/demo"
)

const envNode, envKubeconfig = "REBOOT_NODE", "REBOOT_KUBECONFIG"

var reboots = types.NamespacedName{Namespace: "default", Name: "reboots"}

// mayReboot claims a share under the node's name, so that it outlives this process, and is never given twice.
// Once the node is healthy again, call Unclaim.
func mayReboot(ctx context.Context, locks *leaselock.Client, node string) (slot int, ok bool, err error) {
	status, err := locks.Claim(ctx, reboots, node, leaselock.WithLimit(2), leaselock.WithoutExpiry(), leaselock.WithReason("kernel upgrade"))
	if errors.Is(err, leaselock.ErrHeld) {
		return 0, false, nil
	}
	return status.Slot, err == nil, err
}

func main() {
	if !ranAsAgent() {
		demo.Main(story)
	}
}

// ranAsAgent is a node's agent, if this process was started as one. It reports to its parent, and waits to be killed.
func ranAsAgent() bool {
	node := os.Getenv(envNode)
	if node == "" {
		return false
	}
	fmt.Println(agent(node))
	time.Sleep(time.Minute)
	return true
}

func agent(node string) string {
	cfg, err := clientcmd.BuildConfigFromFlags("", os.Getenv(envKubeconfig))
	if err != nil {
		return err.Error()
	}
	locks, err := leaselock.NewForConfig(cfg)
	if err != nil {
		return err.Error()
	}
	slot, ok, err := mayReboot(context.Background(), locks, node)
	switch {
	case err != nil:
		return err.Error()
	case !ok:
		return "must wait"
	}
	return fmt.Sprint("has slot ", slot)
}

func story(ctx context.Context, s demo.Stage) error {
	self, selfErr := os.Executable()
	locks, err := leaselock.NewForConfig(s.Config())
	if err := errors.Join(selfErr, err); err != nil {
		return err
	}
	ask := func(node, when string) error {
		cmd := exec.CommandContext(ctx, self)
		cmd.Env = append(os.Environ(), envNode+"="+node, envKubeconfig+"="+s.Kubeconfig)
		output, err := cmd.StdoutPipe()
		if err == nil {
			err = cmd.Start()
		}
		if err != nil {
			return err
		}
		answer, _, err := bufio.NewReader(output).ReadLine()
		s.Say(when+":", node, string(answer))
		err = errors.Join(err, cmd.Process.Kill())
		_ = cmd.Wait() // It says that the agent was killed.
		return err
	}
	return errors.Join(
		ask("node-a", "at first"),
		ask("node-b", "at first"),
		ask("node-c", "with both agents killed"),
		ask("node-b", "after its reboot"),
		locks.Unclaim(ctx, reboots, "node-b"),
		ask("node-c", "once node-b is healthy"),
	)
}
