# Loaded into `puppet apply`, in the place of the run that would follow the catalog's compilation.
# ../script.rs has the protocol.
#
# Each step is a transaction over the whole catalog that passes over all resources but one. So what a
# resource knows of the others, as a purged folder or a concatenated file does, is as in a whole run.
#
# A second process gathers the facts and compiles the catalog again, and runs the assertions. That finds
# content which differs in each compilation, such as a timestamp or a random password.

require 'json'
require 'puppet'
require 'puppet/application/apply'

module Converge
  DESK = ENV.delete('desk')

  class << self
    # `owners` has the declared resource behind each generated one.
    attr_accessor :step, :owners

    # Forks the second process, which waits here until the first has compiled its catalog.
    def split
      requests = IO.pipe
      ready = IO.pipe
      @is_second = fork.nil?
      @requests, unused_requests = @is_second ? requests : requests.reverse
      @ready, unused_ready = @is_second ? ready.reverse : ready
      [unused_requests, unused_ready].each(&:close)
      exit!(0) if @is_second && !@requests.gets
    end

    def serve(catalog)
      Puppet::Transaction::AdditionalResourceGenerator.prepend(Generator)
      Puppet::Transaction.prepend(Transaction)
      Puppet::Type.prepend(Resource)
      catalog.host_config = false
      self.owners = {}.compare_by_identity
      resources = catalog.resources.reject { |it| passive?(it) }
      @is_second ? serve_assertions(catalog, resources) : serve_first_runs(catalog, resources)
    end

    def owner(resource)
      owners.fetch(resource, resource)
    end

    # Classes, anchors, fragments and the like: they only pass events on.
    def passive?(resource)
      return false if owners.key?(resource) && resource.type != :whit
      return true if %i[anchor component stage whit].include?(resource.type)

      resource.properties.empty? && %i[generate eval_generate refresh].none? { |it| resource.respond_to?(it) }
    end

    private

    def serve_first_runs(catalog, resources)
      # The two compilations must not see the same second on the clock.
      sleep(1 - Time.now.subsec)
      @requests.puts
      raise Puppet::Error, 'the manifest does not compile a second time' unless @ready.gets

      go = File.open("#{DESK}/go", 'r+')
      answer { list(catalog, resources) }
      while go.gets
        number, turn = File.open("#{DESK}/input", &:gets).split
        resource = resources[number.to_i]
        turn == 'again' ? @requests.puts(JSON.generate(resource.ref)) : answer { apply(catalog, resource) }
      end
    end

    def serve_assertions(catalog, resources)
      @ready.puts
      while (request = @requests.gets)
        answer do
          ref = JSON.parse(request)
          resource = resources.find { |it| it.ref == ref }
          raise Puppet::Error, "#{ref} is not in the catalog when that is compiled again" unless resource

          apply(catalog, resource)
        end
      end
      exit!(0)
    end

    # A child knows nothing of earlier steps, just as a new run would not.
    def answer
      child = fork do
        output, passed = yield
        File.write("#{DESK}/output", JSON.generate(output))
        [$stdout, $stderr].each(&:flush)
        exit!(passed ? 0 : 1)
      rescue StandardError => e
        Puppet.log_exception(e)
        exit!(1)
      end
      File.write("#{DESK}/done", "#{Process.wait2(child).last.exitstatus || 1}\n")
    end

    def list(catalog, resources)
      generator = Puppet::Transaction::AdditionalResourceGenerator.new(catalog, nil, nil)
      catalog.vertices.each { |it| generator.generate_additional_resources(it) }
      graph = catalog.relationship_graph
      return [nil, false] if graph.report_cycles_in_graph

      before = Hash.new do |known, it|
        known[it] = graph.direct_dependencies_of(it).flat_map { |dep| passive?(dep) ? known[dep] : owner(dep) }.uniq
      end
      parts = graph.vertices.reject { |it| passive?(it) }.group_by { |it| owner(it) }
      actions = resources.map do |it|
        after = parts[it].flat_map { |part| before[part] }.uniq - [it]
        { name: it.ref, place: it.file && "#{it.file}:#{it.line}", after: after.map(&:ref) }
      end
      [actions, true]
    end

    def apply(catalog, resource)
      _, memory = File.read("#{DESK}/input").split("\n", 2)
      memory = memory.empty? ? { 'done' => [], 'notified' => [] } : JSON.parse(memory)
      self.step = Step.new(resource, @is_second, memory)
      transaction = catalog.apply
      memory['done'] |= [step.resource.ref]
      [memory, !transaction.any_failed? && !transaction.report.resources_failed_to_generate]
    end
  end

  Step = Struct.new(:resource, :again, :memory) do
    attr_accessor :events

    # In a first run, a refresh waits for its resource's turn. When a resource is run again, those that
    # have had their turn are refreshed at once, so that it is blamed for what they do.
    def chosen?(other)
      # Puppet has catalogs of its own, which make its folders.
      return true unless other.catalog.equal?(resource.catalog)

      owner = Converge.owner(other)
      owner.equal?(resource) || again && notified?(other) && memory['done'].include?(owner.ref)
    end

    def notified?(other)
      events.enum_for(:queued_events, other).any?
    end
  end

  module Application
    def apply_catalog(catalog)
      Converge.serve(catalog)
    end
  end

  module Generator
    def eval_generate(resource)
      Converge.step.chosen?(resource) && super
    end

    def add_resource(resource, parent, *)
      Converge.owners[resource] = Converge.owner(parent) unless @catalog.resource(resource.ref)
      super
    end
  end

  module Resource
    def suitable?
      Converge.step && !Converge.step.chosen?(self) || super
    end
  end

  module Transaction
    def evaluate(&block)
      Converge.step.events ||= event_manager
      super
    end

    def prefetch_if_necessary(resource)
      super if Converge.step.chosen?(resource)
    end

    def eval_resource(resource, *)
      step = Converge.step
      if step.chosen?(resource)
        if step.memory['notified'].delete(resource.ref) && !step.again
          event = resource.event(name: :restarted, status: 'success')
          event_manager.queue_events_for_resource(resource, resource, :refresh, [event])
        end
        super
      elsif step.notified?(resource)
        Converge.passive?(resource) ? super : step.memory['notified'] |= (step.again ? [] : [resource.ref])
      end
    end
  end
end

Puppet::Application::Apply.prepend(Converge::Application)
Converge.split
