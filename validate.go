package leaselock

import (
	"cmp"
	"fmt"
	"os"
	"reflect"
	"strings"
	"sync"
	"time"
	"unicode/utf8"

	apivalidation "k8s.io/apimachinery/pkg/api/validation"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	metav1validation "k8s.io/apimachinery/pkg/apis/meta/v1/validation"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/apimachinery/pkg/util/validation/field"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/client/apiutil"

	"github.com/leaselock/leaselock/internal/record"
)

// Fake clients accept what a server refuses, so input is checked here, before any request. Each check
// function returns the problem and its fix, or "".

const (
	maxIdentity = 253
	maxHolder   = 1024
	maxReason   = 256
	// maxAnnotations leaves the library room for its own under the server's limit.
	maxAnnotations = apivalidation.TotalAnnotationSizeLimitB - 16<<10
)

var podNamespace = sync.OnceValue(func() string {
	name, _ := os.ReadFile("/var/run/secrets/kubernetes.io/serviceaccount/namespace") // Absent outside a pod.
	return strings.TrimSpace(string(name))
})

// resolveNamespace fills in an empty namespace and checks the result.
func (s settings) resolveNamespace(namespace string) (string, error) {
	namespace = cmp.Or(namespace, s.namespace)
	if namespace == "" {
		namespace = podNamespace()
	}
	if namespace == "" {
		return "", invalid("no namespace, and not running in a pod: name one, or use WithNamespace")
	}
	if problem := checkNamespace(namespace); problem != "" {
		return "", invalid(problem)
	}
	// A Client's owner matters only to the calls that store it.
	if s.site&(atLocks|atClaim|atExtend|atRegistry) != 0 && s.ownerNamespace != "" && s.ownerNamespace != namespace {
		return "", invalid(fmt.Sprintf("WithOwner: the owner is in the namespace %q, so the garbage collector would "+
			"delete a Lease in %q while it is held: keep the Lease beside its owner", s.ownerNamespace, namespace))
	}
	return namespace, nil
}

// resolve fills in a key's namespace and checks the key.
func (s settings) resolve(key types.NamespacedName) (types.NamespacedName, error) {
	if problems := validation.IsDNS1123Subdomain(key.Name); len(problems) > 0 {
		return key, invalid(fmt.Sprintf("%q cannot name a Lease, so pass it through SafeName: %s",
			key.Name, problems[0]))
	}
	namespace, err := s.resolveNamespace(key.Namespace)
	if err != nil {
		return key, err
	}
	return types.NamespacedName{Namespace: namespace, Name: key.Name}, nil
}

// forKey applies the options of one call, and resolves its key. If that fails, it returns the key as given.
func (s settings) forKey(at site, key types.NamespacedName, opts []Option) (settings, types.NamespacedName, error) {
	s, err := s.with(at, opts)
	if err == nil {
		key, err = s.resolve(key)
	}
	return s, key, err
}

// checkRenewBelow needs both options, so it runs once all are applied.
func (s settings) checkRenewBelow() error {
	if s.renewBelow > s.ttl {
		return invalid(fmt.Sprintf("WithRenewBelow(%v) exceeds the TTL of %v: lower it, or raise WithTTL",
			s.renewBelow, s.ttl))
	}
	return nil
}

// checkBatching runs once all options are applied, too.
func (s settings) checkBatching() error {
	switch {
	case s.batch > 0 && s.noKeepAlive:
		return invalid("WithBatching needs the background renewal: leave out either it or WithoutKeepAlive")
	case s.batch > s.ttl/3:
		return invalid(fmt.Sprintf("WithBatching(%v) exceeds a third of the TTL of %v: lower it, or raise WithTTL",
			s.batch, s.ttl))
	}
	return nil
}

func checkNamespace(namespace string) string {
	if problems := validation.IsDNS1123Label(namespace); len(problems) > 0 {
		return fmt.Sprintf("%q cannot name a namespace: %s", namespace, problems[0])
	}
	return ""
}

// checkText refuses broken UTF-8, which JSON would change on its way to the server.
func checkText(what, text string, limit int) string {
	if text == "" || len(text) > limit || !utf8.ValidString(text) {
		return fmt.Sprintf("%s must be 1 to %d bytes of UTF-8, and is %.40q (%d bytes)", what, limit, text, len(text))
	}
	return ""
}

func checkPositive(d time.Duration) string {
	if d <= 0 {
		return fmt.Sprintf("%v is not positive: give a positive duration, or leave the option out", d)
	}
	return ""
}

func checkLimit(limit int) string {
	if limit < 1 || limit > record.MaxLimit {
		return fmt.Sprintf("the limit is %d: use 1 to %d, and spread more holders over several keys",
			limit, record.MaxLimit)
	}
	return ""
}

func checkKey(key string) string {
	return describe(metav1validation.ValidateLabelName(key, field.NewPath("key")))
}

func checkLabels(labels map[string]string) string {
	return describe(metav1validation.ValidateLabels(labels, field.NewPath("labels")))
}

func checkAnnotations(annotations map[string]string) string {
	size := 0
	for key, value := range annotations {
		if strings.HasPrefix(key, record.Prefix) {
			return fmt.Sprintf("the key %q is reserved: use a prefix of your own", key)
		}
		if !utf8.ValidString(value) {
			return fmt.Sprintf("the value of %q is not UTF-8: encode it", key)
		}
		size += len(key) + len(value)
	}
	if size > maxAnnotations {
		return fmt.Sprintf("annotations take %d bytes: keep them to %d", size, maxAnnotations)
	}
	return describe(apivalidation.ValidateAnnotations(annotations, field.NewPath("annotations")))
}

func checkData(data map[string]string, size int) string {
	if size > record.MaxData {
		return fmt.Sprintf("the data takes %d bytes as JSON: keep it to %d", size, record.MaxData)
	}
	for key, value := range data {
		if !utf8.ValidString(key) || !utf8.ValidString(value) {
			return fmt.Sprintf("the entry %q is not UTF-8: encode it", key)
		}
	}
	return ""
}

// identify returns what identifies obj, or else the problem.
func identify(obj client.Object, scheme *runtime.Scheme) (record.Object, string) {
	if isNil(obj) || scheme == nil {
		return record.Object{}, "the object or the scheme is nil: pass both"
	}
	kind, err := apiutil.GVKForObject(obj, scheme)
	if err != nil {
		return record.Object{}, fmt.Sprintf("add the object's type to the scheme: %v", err)
	}
	if obj.GetName() == "" || obj.GetUID() == "" {
		return record.Object{}, "the object has no name or no UID: pass one that was read from the API server, " +
			"and in a test on a fake client set its UID"
	}
	return record.Object{
		APIVersion: kind.GroupVersion().String(), Kind: kind.Kind,
		Namespace: obj.GetNamespace(), Name: obj.GetName(), UID: obj.GetUID(),
	}, ""
}

func checkOwner(owner metav1.OwnerReference) string {
	return describe(apivalidation.ValidateOwnerReferences([]metav1.OwnerReference{owner}, field.NewPath("owner")))
}

func describe(problems field.ErrorList) string {
	if len(problems) == 0 {
		return ""
	}
	return problems.ToAggregate().Error()
}

// isNil also sees a nil pointer inside an interface.
func isNil[T comparable](v T) bool {
	value := reflect.ValueOf(v)
	return !value.IsValid() || (value.Kind() == reflect.Pointer || value.Kind() == reflect.Func) && value.IsNil()
}
