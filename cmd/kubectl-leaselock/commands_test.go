//go:build unix

package main

import (
	"cmp"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	authenticationv1 "k8s.io/api/authentication/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes/scheme"
	"k8s.io/client-go/tools/clientcmd"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"
	controllerfake "sigs.k8s.io/controller-runtime/pkg/client/fake"
	"sigs.k8s.io/yaml"

	"github.com/leaselock/leaselock"
	"github.com/leaselock/leaselock/internal/testing/testenv"
)

func TestClaimAndUnclaim(t *testing.T) {
	c := newCluster(t)
	c.expect(0, "claim deploys --holder freeze --no-expiry --reason incident --data ticket=a=1 --data by=yes",
		`claimed by "freeze"`)
	c.expect(0, "claim deploys --holder freeze --no-expiry -o name", `^lease.coordination.k8s.io/deploys\n$`)
	c.expect(124, "claim deploys --holder other --ttl 1h", `held by "freeze" \(incident\)`)
	c.expect(124, "run --timeout 0 deploys -- true", `held by "freeze" \(incident\)`)
	c.expect(124, "unclaim deploys --holder other")
	c.expect(0, "describe deploys", `Data: +by=yes\n +Data: +ticket=a=1`, `Expires: +never`)
	c.expect(0, "describe deploys -o yaml", `- holder: freeze\n`, `by: "yes"`)
	c.expect(0, "unclaim deploys --holder freeze")

	// A job that runs once a period.
	c.expect(0, "claim deploys --holder first --ttl 1s")
	c.expect(124, "claim deploys --holder second --ttl 1h")
	time.Sleep(3 * time.Second)
	c.expect(0, "claim deploys --holder second --ttl 1h --max-clock-skew 0s")
}

func TestDataAndObjectsAreShownAsText(t *testing.T) {
	c := newCluster(t)
	node := &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: "n0", UID: "u0"}}
	text := hostile + "\U000e0001"
	c.claim("reboot", "n0", leaselock.WithLimit(2), leaselock.WithData(map[string]string{text: text}),
		leaselock.WithHolderObject(node, scheme.Scheme, controllerfake.NewClientBuilder().WithObjects(node).Build()))
	c.claim("reboot", "n1", leaselock.WithLimit(2))
	c.claim("other", "n1")
	c.expect(0, "describe reboot", `Object: +Node n0 \(UID u0\)`, `Data: +a\\x1b`)
	for _, format := range []string{"json", "yaml"} {
		var got leaseList
		out, err := []byte(c.expect(0, "list --holder n0 -o "+format)), error(nil)
		if format == "yaml" {
			out, err = yaml.YAMLToJSON(out)
		}
		c.must(cmp.Or(err, json.Unmarshal(out, &got)))
		if len(got.Items) != 1 || len(got.Items[0].Holds) != 1 || got.Items[0].Holds[0].Data[text] != text ||
			got.Items[0].Holds[0].Object.UID != "u0" {
			t.Fatalf("the %s is %+v", format, got)
		}
	}
	c.expect(0, "list -o name", `^lease.coordination.k8s.io/other\nlease.coordination.k8s.io/reboot\n$`)
	cmd := c.command(os.Args[0], "__complete", "describe", "re")
	out, _ := cmd.Output()
	c.check(cmd, string(out), 0, `^reboot\n:`)
	c.expect(0, "version", `^kubectl leaselock \S+\n$`)
}

func TestADryRunPrunesNothing(t *testing.T) {
	c := newCluster(t)
	c.claim("held", "a")
	c.expect(0, "run free -- true")
	time.Sleep(2 * time.Second)
	c.expect(0, "prune --idle 0s --dry-run", `would prune 1 .*: free\n`)
	c.expect(0, "prune --idle 0s --dry-run=server -o name", `/free\n$`)
	c.expect(0, "prune --idle 0s -o yaml", `pruned: 1\nnames:\n +- free`)
}

func TestReleaseRecordsAnEventWhereItMay(t *testing.T) {
	c := newCluster(t)
	c.plane.NamedUser(t, "on-call", c.namespace, testenv.LeaseRule("get", "patch"))
	for _, as := range []string{"--as on-call", ""} {
		c.claim("pool", "stuck")
		c.expect(0, "release pool --yes "+as, "no longer has")
	}
	events, err := c.plane.Clientset().EventsV1().Events(c.namespace).List(t.Context(), metav1.ListOptions{})
	c.must(err)
	if len(events.Items) != 1 || events.Items[0].Reason != "ForceReleased" || events.Items[0].Regarding.Name != "pool" {
		t.Fatalf("the Events are %+v", events.Items)
	}
}

// token returns the token of a service account that has the rights for a Lock, and no others.
func (c *cluster) token() string {
	accounts := c.plane.Clientset().CoreV1().ServiceAccounts(c.namespace)
	_, err := accounts.Create(c.Context(), &corev1.ServiceAccount{ObjectMeta: metav1.ObjectMeta{Name: "job"}},
		metav1.CreateOptions{})
	c.must(err)
	c.plane.NamedUser(c, "system:serviceaccount:"+c.namespace+":job", c.namespace,
		testenv.LeaseRule("get", "create", "patch", "watch"))
	token, err := accounts.CreateToken(c.Context(), "job", &authenticationv1.TokenRequest{}, metav1.CreateOptions{})
	c.must(err)
	return token.Status.Token
}

// logInWith has the kubeconfig get its credentials from a shell script.
func (c *cluster) logInWith(script string) {
	file, err := clientcmd.LoadFromFile(c.kubeconfig)
	c.must(err)
	file.AuthInfos[file.Contexts[file.CurrentContext].AuthInfo] = &clientcmdapi.AuthInfo{Exec: &clientcmdapi.ExecConfig{
		APIVersion: "client.authentication.k8s.io/v1", InteractiveMode: clientcmdapi.NeverExecInteractiveMode,
		Command: "sh", Args: []string{"-c", script},
	}}
	c.must(clientcmd.WriteToFile(*file, c.kubeconfig))
}

func TestWithOnlyAServiceAccountsToken(t *testing.T) {
	c := newCluster(t)
	ca := filepath.Join(t.TempDir(), "ca.crt")
	c.must(os.WriteFile(ca, c.plane.Config().CAData, 0o600))
	flags := fmt.Sprint("-s ", c.plane.Config().Host, " --certificate-authority ",
		ca, " --token ", c.token(), " -n ", c.namespace)
	c.kubeconfig = ""
	c.expect(0, flags+" --request-timeout 20s run pool -- echo done", "^done\n$")
	c.expect(1, flags+" list", `needs the verb "list"`)
}

func TestRequestTimeout(t *testing.T) {
	c := newCluster(t)
	proxy := testenv.StartProxy(t, c.plane.Env.ControlPlane.APIServer.HostPort())
	proxy.Gate.Lock()
	defer proxy.Gate.Unlock()
	c.reach("https://" + proxy.Address)
	c.expect(1, "list --request-timeout 100ms", `cannot reach .*timeout=100ms`)
}

func TestARunInsideARun(t *testing.T) {
	c := newCluster(t)
	inner := " -- " + os.Args[0] + " run "
	c.expect(0, "run pool"+inner+"pool"+inner+"--read pool -- printenv LEASELOCK_TOKEN", `^\d+\n$`)
	c.expect(0, "run --limit 2 pool"+inner+"other"+inner+"--limit 2 pool -- printenv LEASELOCK_SLOT", "^0\n$")
	c.expect(125, "run --read pool"+inner+"pool -- true", "would wait for itself")

	// What is left of an outer run that has ended counts for nothing. Nor does one on another cluster.
	held := strings.TrimSpace(c.expect(0, "run pool -- printenv "+envHeld))
	c.claim("pool", "other")
	cmd := c.command(os.Args[0], "run", "--timeout", "0", "pool", "--", "true")
	cmd.Env = append(cmd.Env, envHeld+"="+held)
	out, _ := cmd.CombinedOutput()
	c.check(cmd, string(out), 124)
}
